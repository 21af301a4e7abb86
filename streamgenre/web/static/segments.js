// Lists of segments or tracks, with buttons and keyboard shortcuts to play, confirm or correct each one.
import {
  correctionEvents,
  findUndoEntry,
  hasLabels,
  saveCorrection,
  showErrorToast,
  undoCorrection,
  undoLastCorrection,
} from "./corrections.js";
import { createElement, getById, onSingleClick, reconcileChildren, renderIfChanged } from "./dom.js";
import { pickCorrection, prefetchChoices } from "./label-picker.js";
import { playExcerpt, stopPlayback } from "./player.js";
import { createSummaryElements } from "./segment-summary.js";

const NAVIGATION_KEYS = ["j", "k"];
const CATEGORY_BY_KEY = { a: "advert", i: "jingle" };
const SHORTCUT_KEYS = [...NAVIGATION_KEYS, ...Object.keys(CATEGORY_BY_KEY), "p", "y", "c", "t", "u"];
const FOCUSED_ROW_KEY_ALIASES = { ArrowDown: "j", ArrowUp: "k", " ": "p" };

const rowByElement = new WeakMap();
let selectedRow = null;

/** Returns a key that does not change when an open segment closes. */
export function getSegmentKey(segment) {
  return `${segment.source}@${Math.round(segment.start_time)}:${segment.kind === "outage"}`;
}

/** One segment's list item. Its buttons never move, so that a second click cannot hit a different button. */
class SegmentRow {
  constructor(options) {
    this.options = options;
    this.summary = createElement("span", { className: "facts" });
    this.suggestion = createElement("div", { className: "suggestion" });
    const createButton = (text, handler) => onSingleClick(createElement("button", {}, text), handler);
    this.playButton = createButton("Play", () => this.togglePlayback());
    this.confirmButton = createButton("Confirm", () => this.confirmLabels());
    this.changeButton = createButton("Change", () => this.openPicker(false));
    this.undoButton = createButton("Undo", () => undoCorrection(this.segment));
    const buttons = [this.playButton, this.confirmButton, this.changeButton, this.undoButton];
    this.actions = createElement("span", { className: "actions" }, ...buttons);
    const description = createElement("div", { className: "description" }, this.summary, this.suggestion);
    this.element = createElement("li", { className: "segment", tabIndex: -1 }, description, this.actions);
    this.element.addEventListener("focusin", () => this.markSelected());
    rowByElement.set(this.element, this);
  }

  render(segment) {
    this.segment = segment;
    const createSummary = () => createSummaryElements(segment, this.options.showSources, this.confirmedLabels);
    renderIfChanged(this.summary, segment, createSummary);
    this.renderSuggestion(segment);
    this.actions.hidden = segment.id === null;
    this.playButton.disabled = !segment.excerpt;
    this.playButton.title = segment.excerpt ? "" : "No excerpt of this segment is kept";
    this.confirmButton.disabled = segment.corrected;
    this.undoButton.disabled = !findUndoEntry(segment);
  }

  createSuggestionElements(suggestedCategory) {
    const buttons = Object.entries(CATEGORY_BY_KEY).map(([key, category]) => {
      const button = createElement("button", {}, createElement("kbd", {}, key), `Mark as ${category}`);
      return onSingleClick(button, () => this.setCategory(category));
    });
    return [createElement("span", {}, `Short and repeated: likely ${suggestedCategory}`), ...buttons];
  }

  renderSuggestion({ suggested_category: category, corrected }) {
    this.suggestion.hidden = !category;
    this.suggestion.style.visibility = corrected ? "hidden" : ""; // It keeps its height, so that no other row moves.
    renderIfChanged(this.suggestion, category, () => (category ? this.createSuggestionElements(category) : []));
  }

  markSelected() {
    selectedRow?.element.classList.remove("selected");
    selectedRow = this;
    this.element.classList.add("selected");
  }

  /** Focuses the nearest correctable row. `siblingProperty` is "nextElementSibling" or "previousElementSibling". */
  focusSibling(siblingProperty) {
    let sibling = this.element[siblingProperty];
    while (sibling && rowByElement.get(sibling).segment.id === null) sibling = sibling[siblingProperty];
    sibling?.focus();
  }

  togglePlayback() {
    if (this.isPlaying || !this.segment.excerpt) return stopPlayback();
    const onError = () => showErrorToast("This excerpt cannot be played. It may have made room for newer ones.");
    playExcerpt({ id: this.segment.id }, { onStop: () => this.setPlaying(false), onError });
    this.setPlaying(true);
  }

  setPlaying(isPlaying) {
    this.isPlaying = isPlaying;
    this.playButton.textContent = isPlaying ? "Stop" : "Play";
  }

  /** Sends the labels that are on screen, since further plays may have changed the track's pooled labels. */
  async confirmLabels() {
    const { kind, genres, category, labels, corrected } = this.segment;
    if (corrected) return;
    this.confirmedLabels = labels;
    await this.submitCorrection({ kind, genres, category });
  }

  async setCategory(category) {
    await this.submitCorrection({ category, genres: [] });
  }

  async openPicker(shouldFocusTitle) {
    const correction = await pickCorrection(this.segment, shouldFocusTitle);
    this.element.focus({ preventScroll: true });
    if (correction) await this.submitCorrection(correction);
  }

  async submitCorrection(correction) {
    this.element.focus({ preventScroll: true });
    if (this.options.autoAdvance && hasLabels(correction)) {
      stopPlayback(); // Otherwise the user could label the next segment by this one's audio.
      this.focusSibling("nextElementSibling");
    }
    const isSaved = await saveCorrection(this.segment, correction);
    if (!isSaved) this.element.focus();
  }
}

export class SegmentList {
  #rowByKey = new Map();

  /** `options.showSources` adds the source to each caption. With `options.autoAdvance`, saving selects the next row. */
  constructor(listElement, options = {}) {
    this.listElement = listElement;
    this.options = options;
    correctionEvents.addEventListener("saved", ({ detail: { id, segment } }) => {
      const row = getRows(listElement).find((candidate) => [id, segment.id].includes(candidate.segment.id));
      row?.render({ ...row.segment, ...segment }); // A track's row keeps its totals.
    });
  }

  render(segments) {
    const previousRows = this.#rowByKey;
    this.#rowByKey = new Map();
    for (const segment of segments) {
      const key = segment.id ?? getSegmentKey(segment);
      const row = previousRows.get(key) ?? new SegmentRow(this.options);
      row.render(segment);
      this.#rowByKey.set(key, row);
    }
    reconcileChildren(this.listElement, [...this.#rowByKey.values()].map((row) => row.element));
  }

  selectFirst() {
    findFirstCorrectableRow(this.listElement)?.markSelected();
  }
}

const getRows = (listElement) => [...listElement.children].map((element) => rowByElement.get(element));
const findFirstCorrectableRow = (listElement) => getRows(listElement).find((row) => row.segment.id !== null);

async function undoAndFocusRow(fallbackRow) {
  const id = await undoLastCorrection(fallbackRow?.segment);
  if (id) getRows(getById("segments")).find((row) => row.segment.id === id)?.element.focus();
}

function handleShortcut(key) {
  const hasSelection = selectedRow?.element.isConnected && selectedRow.segment.id !== null;
  const row = hasSelection ? selectedRow : findFirstCorrectableRow(getById("segments"));
  if (key === "u") return undoAndFocusRow(row);
  if (!row) return;
  if (!hasSelection || !NAVIGATION_KEYS.includes(key)) row.element.focus();
  if (key === "j" && hasSelection) row.focusSibling("nextElementSibling");
  if (key === "k" && hasSelection) row.focusSibling("previousElementSibling");
  if (key === "p") row.togglePlayback();
  if (key === "y") row.confirmLabels();
  if (key === "c" || key === "t") row.openPicker(key === "t");
  if (key in CATEGORY_BY_KEY) row.setCategory(CATEGORY_BY_KEY[key]);
}

function handleKey(event) {
  const isTyping = event.target.closest("input:not([type=checkbox]), select, dialog");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = (rowByElement.has(event.target) && FOCUSED_ROW_KEY_ALIASES[event.key]) || event.key.toLowerCase();
  if (!SHORTCUT_KEYS.includes(key)) return;
  event.preventDefault();
  // Auto-repeat may only navigate, so that a held key cannot confirm segments that nobody has played.
  if (!event.repeat || NAVIGATION_KEYS.includes(key)) handleShortcut(key);
}

export function enableSegmentShortcuts() {
  document.addEventListener("keydown", handleKey);
  prefetchChoices();
}
