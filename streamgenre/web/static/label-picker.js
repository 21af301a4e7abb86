// Selects a segment's labels, in a dialog or embedded in a view. One click or key press submits the selection, unless
// "Several genres" is checked. A selection has `genres`, which is empty if it has a `kind` or a `category`.
import { getErrorMessage, getJson } from "./api.js";
import { showErrorToast } from "./corrections.js";
import { createElement, getById, onSingleClick } from "./dom.js";
import { applyLabelStyle, formatLabel } from "./labels.js";

const GENRE_SHORTCUT_KEYS = "abcdefghijklmnopqrstuvwxyz890"; // 1 to 7 select the kinds and categories.

const dialog = getById("picker");
const titleInput = getById("own-title");
let renderedChoices = null;
let handlerByKey = new Map();
let buttonByGenre = new Map();
let selectedGenres = [];
let submitSelection = null; // Takes the selection, or null if the user cancels.

function createLabelButton(label, key, handler) {
  const swatch = applyLabelStyle(createElement("i", { className: "swatch" }), label);
  const keyHint = key ? createElement("kbd", {}, key) : "";
  const button = createElement("button", { type: "button" }, keyHint, swatch, formatLabel(label));
  if (key) handlerByKey.set(key, handler);
  return onSingleClick(button, handler);
}

function setSelectedGenres(genres) {
  selectedGenres = genres;
  for (const [name, button] of buttonByGenre) {
    button.ariaPressed = genres.includes(name);
    button.dataset.rank = genres.indexOf(name) + 1;
  }
}

function selectGenre(genre, { shiftKey }) {
  if (shiftKey) getById("several").checked = true;
  if (!getById("several").checked) submitSelection({ genres: [genre] });
  else if (selectedGenres.includes(genre)) setSelectedGenres(selectedGenres.filter((other) => other !== genre));
  else setSelectedGenres([...selectedGenres, genre]);
}

export function clearSelection() {
  getById("picker-form").reset();
  setSelectedGenres([]);
}

/** A genre's shortcut is its first unassigned letter. Top-level genres are listed first, and so have priority. */
export function renderChoices({ genres, kinds, categories }) {
  const choices = JSON.stringify([genres, kinds, categories]);
  if (choices === renderedChoices) return;
  renderedChoices = choices;
  handlerByKey = new Map();
  buttonByGenre = new Map();
  const isKeyAvailable = (key) => GENRE_SHORTCUT_KEYS.includes(key) && !handlerByKey.has(key);
  for (const genre of genres) {
    const key = [...genre, ...GENRE_SHORTCUT_KEYS].find(isKeyAvailable);
    buttonByGenre.set(genre, createLabelButton(genre, key, (event) => selectGenre(genre, event)));
  }
  const selections = [...kinds.map((kind) => ({ kind })), ...categories.map((category) => ({ category }))];
  const otherButtons = selections.map(({ kind, category }, index) =>
    createLabelButton(kind ?? category, String(index + 1), () => submitSelection({ kind, category, genres: [] })),
  );
  getById("picker-genres").replaceChildren(...buttonByGenre.values());
  getById("picker-kinds").replaceChildren(...otherButtons);
  setSelectedGenres(selectedGenres);
}

const loadChoices = async () => renderChoices(await getJson("page/choices"));

/** Lets a shortcut work immediately after the dialog opens. Opening it retries after a failure. */
export const prefetchChoices = () => loadChoices().catch(() => {});

function renderScope() {
  const scopeText = getById("this-play").checked ? "The other plays stay as they are." : "This applies to every play.";
  getById("picker-scope-text").textContent = scopeText;
}

const isTitleEdited = () => titleInput.value !== titleInput.defaultValue;

/** Opens the dialog. Resolves to the selection with `this_play` and any edited `title`, or to null on cancel. */
export function pickCorrection(segment, shouldFocusTitle) {
  titleInput.defaultValue = segment.title ?? "";
  clearSelection();
  getById("picker-heading").textContent = segment.track_id ? "What is this track?" : "What is this segment?";
  getById("picker-scope").hidden = !segment.track_id;
  renderScope();
  dialog.showModal();
  (shouldFocusTitle ? titleInput : dialog).focus();
  if (shouldFocusTitle) titleInput.select();
  loadChoices().catch((error) => {
    submitSelection(null);
    showErrorToast(`The genres cannot be listed: ${getErrorMessage(error)}.`);
  });
  return new Promise((resolve) => {
    submitSelection = (selection) => {
      dialog.close();
      const title = isTitleEdited() ? titleInput.value : undefined;
      resolve(selection && { ...selection, title, this_play: getById("this-play").checked });
    };
  });
}

/** Moves the picker into `container`, whose view must call `renderChoices` and forward keys to `handlePickerKey`. */
export function embedPicker(container, onSelection) {
  container.append(getById("picker-panel"));
  getById("picker-cancel").remove();
  submitSelection = onSelection;
}

function submitSelectedGenres() {
  const genres = [...selectedGenres, getById("own-genre").value.trim()].filter(Boolean);
  if (genres.length) submitSelection({ genres });
  else if (isTitleEdited()) submitSelection({});
}

export function handlePickerKey(event) {
  const isTyping = event.target.matches("input:not([type=checkbox])");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  if (event.key === "Enter" && !event.target.closest("a, button, input")) submitSelectedGenres();
  handlerByKey.get(event.key.toLowerCase())?.(event);
}

getById("picker-form").onsubmit = (event) => {
  event.preventDefault();
  submitSelectedGenres();
};
// Otherwise Save would submit genres that are selected although the box says that only one can be.
getById("several").onchange = () => setSelectedGenres([]);
getById("this-play").onchange = renderScope;
getById("picker-cancel").onclick = () => submitSelection(null);
dialog.oncancel = () => submitSelection(null);
dialog.onkeydown = handlePickerKey;
