// The views of a time range of the history: one source's airtime and segments, the tracks, and the review list.
import { getErrorMessage, getJson } from "./api.js";
import { correctionEvents } from "./corrections.js";
import { createElement, formatDuration, getById, renderIfChanged, setTextOrHide } from "./dom.js";
import { applyLabelStyle, formatLabel } from "./labels.js";
import { Poller } from "./poller.js";
import { SegmentList } from "./segments.js";
import { buildUrl, restoreScroll } from "./url-state.js";

const POLL_INTERVAL_MS = 5000;
const BACKOFF_FACTOR = 20;
const TIMEOUT_MS = 60000;
const HEADING_BY_GROUP = { genre: "Genres", kind: "Kinds", category: "Categories", apart: "Not counted as airtime" };
const TRACK_LISTS = {
  tracks: {
    heading: "Tracks",
    order: "the most played first",
    emptyNote: "No track was played in this range.",
    isQueue: false,
  },
  review: {
    heading: "Review",
    order: "the most uncertain airtime first",
    emptyNote: "No music in this range is waiting for review.",
    isQueue: true,
  },
};

const formatPercent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);

/** Returns the query parameters of the selected range, and shows the date inputs if it is a custom one. */
function readRangeControls() {
  const preset = getById("range").value;
  const isCustom = preset === "custom";
  getById("custom").hidden = !isCustom;
  const range = isCustom ? { since: getById("from").value, until: getById("until").value } : { since: preset };
  return { ...range, tz: Intl.DateTimeFormat().resolvedOptions().timeZone };
}

/** Returns a function that loads and renders the range. A correction or a newer request discards a pending response. */
function createRangeLoader(path, getParameters, renderBody) {
  let latestRequestId = null;
  correctionEvents.addEventListener("saved", () => (latestRequestId = null));
  return async () => {
    const requestId = Symbol();
    latestRequestId = requestId;
    const parameters = { ...getParameters(), ...readRangeControls() };
    const result = await getJson(path, parameters, TIMEOUT_MS).catch((error) => error);
    if (latestRequestId !== requestId) return;
    const isError = result instanceof Error;
    setTextOrHide(getById("past-problem"), isError ? `This range cannot be shown: ${getErrorMessage(result)}.` : "");
    document.querySelector(".columns").hidden = isError && result.status === 400;
    if (isError) return;
    renderBody(result);
    restoreScroll();
  };
}

function createRow(className, ...cells) {
  return createElement("div", { className }, ...cells.map((cell) => createElement("span", {}, cell)));
}

function createShareRows(row, isShareWithheld) {
  const bar = applyLabelStyle(createElement("i"), row.name);
  bar.style.width = `${100 * row.share_once}%`;
  const shareCells = isShareWithheld ? ["", "-"] : [bar, formatPercent(row.share_once)];
  const cells = [formatLabel(row.name), ...shareCells, formatDuration(row.seconds_once)];
  const createCauseRow = ([cause, seconds]) => createRow("share part", cause, "", "", formatDuration(seconds));
  const causeRows = Object.entries(row.causes ?? {}).map(createCauseRow);
  return [createRow(row.parent ? "share part" : "share", ...cells), ...causeRows];
}

function createAirtimeElements({ rows, coverage, corrected, too_little_airtime: hasTooLittleAirtime }) {
  if (!rows.length) return [createElement("p", {}, "Nothing was monitored in this range.")];
  const groupElements = Object.entries(HEADING_BY_GROUP).flatMap(([group, heading]) => {
    const groupRows = rows.filter((row) => row.group === group);
    const shareRows = groupRows.flatMap((row) => createShareRows(row, hasTooLittleAirtime && group !== "apart"));
    return shareRows.length ? [createElement("h3", {}, heading), ...shareRows] : [];
  });
  const correctedText = corrected ? `, and ${formatPercent(corrected)} of that was corrected` : "";
  const coverageText = `${formatPercent(coverage)} of this range was monitored${correctedText}.`;
  const footnote = "Each second counts once, under its first genre. A subgenre has its part of its parent's time.";
  return [
    createElement("p", { className: "coverage" }, coverageText),
    ...groupElements,
    createElement("p", { className: "note" }, footnote),
  ];
}

/** Shows the airtime and segments of `source`. Returns the poller that refreshes them. */
export function startSourceHistoryView(source) {
  const segmentList = new SegmentList(getById("segments"));
  const loadRange = createRangeLoader("page/airtime", () => ({ source }), ({ airtime, segments, truncated }) => {
    renderIfChanged(getById("airtime"), airtime, () => createAirtimeElements(airtime));
    segmentList.render(segments);
    const note = truncated ? `These are the latest ${segments.length}. Choose a range to see earlier ones.` : "";
    setTextOrHide(getById("segments-note"), segments.length ? note : "No segment lies in this range.");
  });
  const poller = new Poller(loadRange, POLL_INTERVAL_MS, BACKOFF_FACTOR);
  getById("past").hidden = false;
  getById("past").addEventListener("input", () => poller.pollNow());
  correctionEvents.addEventListener("saved", () => poller.pollNow());
  poller.pollNow();
  return poller;
}

function createSourceOptions(names, selectedName) {
  const createOption = (name) => new Option(name, name, false, name === selectedName);
  return [new Option("All sources", ""), ...[...new Set([...names, selectedName])].filter(Boolean).map(createOption)];
}

/** Shows a list of TRACK_LISTS, for all sources if `source` is null. It is not polled, so that its rows do not move. */
export function startTrackListView(view, source) {
  const { heading, order, emptyNote, isQueue } = TRACK_LISTS[view];
  const segmentList = new SegmentList(getById("segments"), { showSources: true, autoAdvance: isQueue });
  const getParameters = () => ({ ...(source === null ? {} : { source }), playable: getById("playable").checked });
  const loadRange = createRangeLoader(`page/${view}`, getParameters, ({ segments, truncated, sources }) => {
    renderIfChanged(getById("source"), sources, () => createSourceOptions(sources, source));
    segmentList.render(segments);
    segmentList.selectFirst();
    const note = truncated && !isQueue ? `These are the first ${segments.length}. "streamgenre tracks" lists all.` : "";
    setTextOrHide(getById("segments-note"), segments.length ? note : emptyNote);
  });
  getById("segments-heading").textContent = `${heading}${source === null ? "" : ` of ${source}`}: ${order}`;
  getById("airtime-card").remove();
  for (const id of ["past", "source-choice", "playable-choice"]) getById(id).hidden = false;
  getById("next-batch").hidden = !isQueue;
  getById("past").addEventListener("input", loadRange);
  getById("next-batch").onclick = loadRange;
  getById("source").onchange = ({ target }) => {
    location.assign(buildUrl({ source: target.value || null }));
    target.value = source ?? ""; // Back restores this page with the value that it has when it is left.
  };
  loadRange();
}
