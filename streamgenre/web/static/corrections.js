// Saves and undoes corrections, and shows the result in a toast at the bottom of the page.
import { getErrorMessage, postJson } from "./api.js";
import { getById, onSingleClick } from "./dom.js";
import { formatLabel, formatPlayCount } from "./labels.js";

const SUCCESS_TOAST_MS = 10000;

/** Dispatches "saved", with the requested `id` and the updated `segment` in `detail`. A re-cut changes the ID. */
export const correctionEvents = new EventTarget();

let toastTimer = null;
let undoStack = []; // The corrections made on this page, oldest first.
let lastWrite = Promise.resolve();

function hideToast() {
  getById("outcome").hidden = true;
}

function showToast(text, isError) {
  getById("outcome-text").textContent = text;
  getById("outcome-undo").hidden = isError || !undoStack.length;
  getById("outcome").classList.toggle("alert", isError);
  getById("outcome").hidden = false;
  clearTimeout(toastTimer);
  if (!isError) toastTimer = setTimeout(hideToast, SUCCESS_TOAST_MS);
}

export const showErrorToast = (text) => showToast(text, true);

/** Serializes writes, so that they reach the daemon in the order of the key presses. */
function enqueueWrite(write) {
  lastWrite = lastWrite.then(write);
  return lastWrite;
}

function describeScope({ segment, play_count: playCount }, isForThisPlay) {
  if (!segment.track_id) return "";
  return isForThisPlay ? " for this play only" : ` for ${formatPlayCount(playCount)}`;
}

/** Describes the values of `segment` that the write of `entry` has changed. */
function describeValues({ labels, title }, { hasLabels, hasTitle }) {
  const titleText = title ? `titled “${title}”` : "untitled";
  return [...(hasLabels ? labels.map(formatLabel) : []), ...(hasTitle ? [titleText] : [])].join(", ");
}

/** Posts `fields` for the undo stack's `entry`, and shows the text from `onSaved`. Resolves to whether it was saved. */
async function postWrite(path, entry, fields, onSaved) {
  try {
    const body = await postJson(path, { ...fields, id: entry.id, this_play: entry.isForThisPlay });
    showToast(onSaved(describeValues(body.segment, entry), describeScope(body, entry.isForThisPlay)), false);
    correctionEvents.dispatchEvent(new CustomEvent("saved", { detail: { id: entry.id, segment: body.segment } }));
    return true;
  } catch (error) {
    showErrorToast(`Not saved: ${getErrorMessage(error)}.`);
    return false;
  }
}

function postUndo(entry) {
  return postWrite("api/undo", entry, {}, (valuesText, scopeText) => {
    undoStack = undoStack.filter((other) => other !== entry);
    return `Undone${scopeText}. It is now ${valuesText}.`;
  });
}

export const hasLabels = ({ kind, genres, category }) => Boolean(kind || genres || category);

/** `correction` has fields of /api/correct: labels, a `title` or both. Resolves to whether it was saved. */
export function saveCorrection(segment, correction) {
  const entry = {
    id: segment.id,
    trackId: segment.track_id,
    isForThisPlay: Boolean(correction.this_play),
    hasLabels: hasLabels(correction),
    hasTitle: correction.title !== undefined,
  };
  const onSaved = (valuesText, scopeText) => {
    undoStack.push(entry);
    return `Saved${entry.hasLabels ? " as" : ":"} ${valuesText}${scopeText}.`;
  };
  return enqueueWrite(() => postWrite("api/correct", entry, correction, onSaved));
}

/** Returns an undo stack entry for the correction that `segment` shows, or null if it has none. */
export function findUndoEntry({ id, track_id: trackId, corrected, label_origin: labelOrigin }) {
  const isForTrack = (entry) => trackId && entry.trackId === trackId && !entry.isForThisPlay && labelOrigin !== "play";
  const storedEntry = corrected ? { id, isForThisPlay: labelOrigin === "play", hasLabels: true } : null;
  return undoStack.findLast((entry) => entry.id === id || isForTrack(entry)) ?? storedEntry;
}

export function undoCorrection(segment) {
  return enqueueWrite(async () => {
    const entry = findUndoEntry(segment);
    if (entry) await postUndo(entry);
  });
}

/** Undoes the last correction made on this page, or else that of `fallbackSegment`. Resolves to the segment's ID. */
export function undoLastCorrection(fallbackSegment) {
  return enqueueWrite(async () => {
    const entry = undoStack.at(-1) ?? (fallbackSegment && findUndoEntry(fallbackSegment));
    if (entry) await postUndo(entry);
    return entry?.id;
  });
}

onSingleClick(getById("outcome-undo"), () => undoLastCorrection());
getById("outcome-close").onclick = hideToast;
