// The audit view: plays a stored sample's excerpts in order and saves each answer. It never shows the model's labels.
import { getErrorMessage, getJson, postJson } from "./api.js";
import { createElement, getById, onSingleClick, renderIfChanged, setTextOrHide } from "./dom.js";
import { clearSelection, embedPicker, handlePickerKey, renderChoices } from "./label-picker.js";
import { formatLabel } from "./labels.js";
import { playExcerpt, stopPlayback } from "./player.js";
import { Poller } from "./poller.js";
import { renderQuotaIntervals } from "./quota-intervals.js";
import { buildUrl, selectedAudit } from "./url-state.js";

const POLL_INTERVAL_MS = 15000;
const BACKOFF_FACTOR = 20;
const TIMEOUT_MS = 60000;
const NO_AUDIO_MESSAGE = "This excerpt cannot be played. Restore its imported file, find it elsewhere, or skip it.";

let audit = null; // The view model that is on screen. Every write names the item in it.
let isWriting = false;
let isPlaying = false;
let intervalPoller = null;
const quotaByKey = new Map();
const changedSources = new Set();

const showProblem = (text) => setTextOrHide(getById("audit-problem"), text);

function setPlaying(value) {
  isPlaying = value;
  getById("audit-play-text").textContent = value ? "Stop" : "Play";
  getById("audit-playback").value = 0;
}

function togglePlayback() {
  if (isPlaying || !audit.current) return stopPlayback();
  showProblem("");
  playExcerpt(
    { id: audit.current.id, time: audit.current.time },
    {
      onStop: () => setPlaying(false),
      onProgress: (fraction) => (getById("audit-playback").value = fraction),
      onError: () => showProblem(NO_AUDIO_MESSAGE),
    },
  );
  setPlaying(true);
}

function renderProgress({ answered_count: answeredCount, skipped_count: skippedCount, item_count: itemCount }) {
  Object.assign(getById("audit-progress"), { max: itemCount || 1, value: answeredCount + skippedCount });
  const skippedText = skippedCount ? `, ${skippedCount} skipped` : "";
  getById("audit-count").textContent = `${answeredCount} of ${itemCount} answered${skippedText}`;
  getById("audit-unskip").hidden = !skippedCount;
}

function renderItems({ current, previous }) {
  getById("audit-question").hidden = !current;
  getById("audit-finished").hidden = Boolean(current);
  getById("audit-caption").textContent = current?.caption ?? "";
  getById("audit-undo").disabled = !previous;
  const previousText = previous?.labels?.map(formatLabel).join(", ") ?? "skipped";
  getById("audit-previous").textContent = previous ? `Last answer: ${previousText}` : "";
}

function renderAudit(viewModel) {
  const isNewItem = viewModel.current?.id !== audit?.current?.id;
  audit = viewModel;
  getById("audit-title").textContent = audit.title;
  renderProgress(audit);
  renderItems(audit);
  renderChoices(audit.choices);
  if (isNewItem) {
    clearSelection();
    stopPlayback();
    togglePlayback();
  }
  getById("audit-card").focus({ preventScroll: true }); // Otherwise Space would press the last button again.
}

/** Input is dropped during a write, not queued: it would apply to an excerpt that the user has not heard. */
async function postAction(action, item, fields = {}) {
  if (isWriting) return;
  isWriting = true;
  getById("audit-card").ariaBusy = true;
  try {
    const viewModel = await postJson(`page/audit/${action}`, { audit: audit.id, id: item?.id, ...fields });
    showProblem("");
    renderAudit(viewModel);
    if (item) changedSources.add(item.source);
    intervalPoller.pollNow();
  } catch (error) {
    showProblem(`Not saved: ${getErrorMessage(error)}.`);
  } finally {
    isWriting = false;
    getById("audit-card").ariaBusy = false;
  }
}

const answerItem = (selection) => audit.current && postAction("answer", audit.current, selection);
const skipItem = () => audit.current && postAction("skip", audit.current);
const undoItem = () => audit.previous && postAction("undo", audit.previous);
const ACTION_BY_KEY = { " ": togglePlayback, ArrowRight: skipItem, ArrowLeft: undoItem };

function handleKey(event) {
  if (event.target.closest("input:not([type=checkbox])") || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = ACTION_BY_KEY[event.key];
  if (!action) return handlePickerKey(event);
  if (event.key === " " && event.target.closest("button, input")) return;
  event.preventDefault();
  if (!event.repeat) action();
}

/** After a write, only its source is evaluated again, since many sources take several seconds. */
async function updateIntervals() {
  const sources = quotaByKey.size ? [...changedSources] : [];
  changedSources.clear();
  const parameters = [["audit", audit.id], ...sources.map((source) => ["source", source])];
  const result = await getJson("page/audit/quotas", parameters, TIMEOUT_MS).catch((error) => error);
  const isError = result instanceof Error;
  setTextOrHide(getById("audit-quotas-problem"), isError ? `These are out of date: ${getErrorMessage(result)}.` : "");
  if (isError || !sources.length) quotaByKey.clear();
  if (isError) return;
  for (const quota of result.quotas) quotaByKey.set(`${quota.name}\n${quota.terms}`, quota);
  renderQuotaIntervals(getById("audit-quotas"), [...quotaByKey.values()]);
}

function renderOtherAudits(audits) {
  const createItem = ({ id, title }) =>
    createElement("li", {}, createElement("a", { href: buildUrl({ audit: id }) }, title));
  renderIfChanged(getById("other-audits-list"), audits, () => audits.map(createItem));
  getById("other-audits").hidden = !audits.length;
}

/** Shows the audit that the URL selects, or else the newest. */
export async function startAuditView() {
  getById("audit").hidden = false;
  const body = await getJson("page/audit", selectedAudit === null ? {} : { audit: selectedAudit }).catch((error) => {
    showProblem(`The audit cannot be shown: ${getErrorMessage(error)}.`);
  });
  if (!body) return;
  getById("no-audit").hidden = Boolean(body.audit);
  if (!body.audit) return;
  getById("audit-columns").hidden = false;
  embedPicker(getById("audit-picker"), answerItem);
  renderOtherAudits(body.other_audits);
  renderAudit(body.audit);
  onSingleClick(getById("audit-play"), () => {
    togglePlayback();
    getById("audit-card").focus({ preventScroll: true });
  });
  onSingleClick(getById("audit-skip"), skipItem);
  onSingleClick(getById("audit-undo"), undoItem);
  onSingleClick(getById("audit-unskip"), () => postAction("unskip"));
  onSingleClick(getById("audit-extend"), () => postAction("extend", null, { item_count: audit.item_count }));
  document.addEventListener("keydown", handleKey);
  intervalPoller = new Poller(updateIntervals, POLL_INTERVAL_MS, BACKOFF_FACTOR);
  intervalPoller.pollNow();
}
