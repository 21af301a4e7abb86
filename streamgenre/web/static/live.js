// The live page's entry point. It polls the daemon once a second; the daemon computes everything that is shown.
import { getJson, HttpError } from "./api.js";
import { startAuditView } from "./audit.js";
import { CardList } from "./cards.js";
import { createElement, formatTimestamp, getById, renderIfChanged, setTextOrHide } from "./dom.js";
import { startSourceHistoryView, startTrackListView } from "./history-views.js";
import { formatLabel } from "./labels.js";
import { Poller } from "./poller.js";
import { updateScores } from "./scores.js";
import { enableSegmentShortcuts } from "./segments.js";
import { buildUrl, isAuditView, isReviewView, isTracksView, restoreScroll, selectedSource } from "./url-state.js";

const POLL_INTERVAL_MS = 1000;
const RECORDED_POLL_INTERVAL_MS = 30000;
const TIMEOUT_MS = 5000;
const MAX_RECORDED_LINK_COUNT = 100;

const hasBoard = !isReviewView && !isTracksView && !isAuditView;
const isFrontPage = selectedSource === null && hasBoard;
const cardList = new CardList();
const statePoller = new Poller(updateLiveState, POLL_INTERVAL_MS);
let historyPoller = null;
let liveState = null;

function createSourceLink(name, overrides = {}) {
  return createElement("a", { href: buildUrl({ source: name, view: null, audit: null, ...overrides }) }, name);
}

function updateNavigationLinks() {
  getById("home").href = buildUrl({ source: null, view: null, audit: null });
  getById("back").href = getById("home").href;
  getById("to-tracks").href = buildUrl({ view: "tracks", audit: null });
  getById("to-review").href = buildUrl({ view: "review", audit: null });
  getById("to-audit").href = buildUrl({ source: null, view: "audit" });
}

function createAlertItem(alert) {
  const detail = createElement("bdi", { className: "soft" }, alert.detail && ` (${alert.detail})`);
  const children = [`${formatTimestamp(alert.time)} `, createSourceLink(alert.source), alert.trouble, detail];
  return createElement("li", {}, ...children);
}

function renderAlerts({ alerts, problems }) {
  renderIfChanged(getById("alerts"), [alerts, problems, buildUrl()], () => [
    ...problems.map((problem) => createElement("li", {}, problem)),
    ...alerts.map(createAlertItem),
  ]);
  getById("alerts").hidden = !alerts.length && !problems.length;
  const countPrefix = alerts.length ? `(${alerts.length}) ` : "";
  const viewName = (isReviewView && "Review") || (isTracksView && "Tracks") || (isAuditView && "Audit");
  document.title = countPrefix + [viewName, selectedSource, "streamgenre"].filter(Boolean).join(" - ");
}

function renderSummary({ states }) {
  const counts = Object.entries(states).map(([state, count]) => `${count} ${formatLabel(state)}`);
  const emptyText = selectedSource === null ? "no live sources" : `${selectedSource} is not running`;
  getById("summary").textContent = counts.join(", ") || emptyText;
  getById("axis").hidden = !counts.length;
}

/** Links to the sources that are in the history but not running, such as imported recordings, and to the audit. */
async function updateRecordedSources() {
  const { sources = [], unanswered_count: unansweredCount } = await getJson("page/recorded").catch(() => ({}));
  getById("to-audit").textContent = unansweredCount ? `Audit (${unansweredCount} to answer)` : "Audit";
  const names = sources.slice(0, MAX_RECORDED_LINK_COUNT);
  renderIfChanged(getById("recorded"), names, () => [
    "Also in the history:",
    ...names.flatMap((name) => [" ", createSourceLink(name, { range: "0" })]),
  ]);
  getById("recorded").hidden = !names.length;
}

function showOfflineBanner(error) {
  const status = error instanceof HttpError ? error.status : null;
  const ageText = liveState ? `, so this is as it stood at ${formatTimestamp(liveState.time)}` : "";
  let reason = `The daemon is not answering${ageText}. Trying again…`;
  if (status === 401) reason = `The daemon does not accept this browser's token${ageText}. Enter its http_token.`;
  if (status === 403) reason = `The daemon refuses this page${ageText}: ${error.message}`;
  setTextOrHide(getById("offline-reason"), reason);
  getById("token-form").hidden = status !== 401;
  getById("offline").hidden = false;
  getById("summary").textContent = "out of touch";
  document.body.classList.add("stale");
  cardList.markStale();
}

async function updateLiveState() {
  const previousState = liveState;
  const parameters = selectedSource === null ? { filter: getById("search").value } : { source: selectedSource };
  try {
    liveState = await getJson("page/present", parameters, TIMEOUT_MS);
  } catch (error) {
    showOfflineBanner(error);
    return;
  }
  getById("offline").hidden = true;
  document.body.classList.remove("stale");
  renderSummary(liveState);
  renderAlerts(liveState);
  if (hasBoard) cardList.render(liveState);
  setTextOrHide(getById("filter-note"), liveState.filter_note);
  if (!previousState) startView();
  else if (liveState.sources[0]?.revision !== previousState.sources[0]?.revision) historyPoller?.pollNow();
}

/** Starts the view that the URL selects. Each view restores the scroll position once it has its full height. */
async function startView() {
  if (isAuditView) {
    startAuditView();
  } else if (isReviewView || isTracksView) {
    startTrackListView(isReviewView ? "review" : "tracks", selectedSource);
  } else if (isFrontPage) {
    restoreScroll();
    new Poller(updateRecordedSources, RECORDED_POLL_INTERVAL_MS).pollNow();
  } else {
    await new Poller(() => updateScores(selectedSource, liveState), POLL_INTERVAL_MS).pollNow();
    historyPoller = startSourceHistoryView(selectedSource);
  }
}

getById("token-form").onsubmit = async (event) => {
  event.preventDefault();
  const tokenInput = getById("token");
  const url = `./?${new URLSearchParams({ token: tokenInput.value.trim() })}`;
  const response = await fetch(url, { cache: "no-store" }).catch(() => null); // The response sets the cookie.
  tokenInput.setCustomValidity(response?.status === 401 ? "That is not the daemon's token." : "");
  if (tokenInput.reportValidity()) tokenInput.value = "";
  statePoller.pollNow();
};
getById("token").oninput = () => getById("token").setCustomValidity("");
getById("search").addEventListener("input", () => statePoller.pollNow());
document.addEventListener("input", updateNavigationLinks);

getById("search").hidden = !isFrontPage;
getById("back").hidden = isFrontPage;
getById("to-tracks").hidden = isTracksView;
getById("to-review").hidden = isReviewView;
getById("to-audit").hidden = isAuditView;
for (const id of ["span", "board"]) getById(id).hidden = !hasBoard;
if (!isAuditView) enableSegmentShortcuts();
updateNavigationLinks();
statePoller.pollNow();
