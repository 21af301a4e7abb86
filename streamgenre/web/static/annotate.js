// The listening test. A vote is accepted only after its excerpt has played, and is saved before the page advances.
import { createElement, getById, onSingleClick, setTextOrHide } from "./dom.js";

const SHORTCUT_KEYS = "1234567890abcdefghijklmnopqrstuvwxyz";
const SCREEN_IDS = ["welcome", "excerpt", "rest", "done"];
const MIN_PLAYED_S = 1;
const VOTE_TIMEOUT_MS = 20000;
const player = getById("player");
let test = null;
let excerptIndex = 0;
let navigationCount = 0; // Incremented on each screen change, so that a stale response can be detected.
let votesSinceRest = 0;
let isSaving = false;
let restTimer = null;

/** Resolves to the response body, or throws an error whose message is meant for the listener. */
async function fetchBlob(path, options = {}) {
  let response, body;
  try {
    response = await fetch(path, options);
    body = await response.blob();
  } catch {
    throw new Error("the test is not answering. Check that streamgenre annotate is still running, and try again");
  }
  if (response.ok) return body;
  if (response.status === 401) throw new Error("the test has a new address. Open the one that it printed");
  const isJson = body.type.startsWith("application/json");
  throw new Error(isJson ? JSON.parse(await body.text()).error : `the server answered ${response.status}`);
}

const setError = (message) => setTextOrHide(getById("problem"), message && `${message}.`);
const isScreenVisible = (screenId) => !getById(screenId).hidden;

function showScreen(screenId) {
  for (const id of SCREEN_IDS) getById(id).hidden = id !== screenId;
  navigationCount += 1;
  clearInterval(restTimer);
  setError(null);
  URL.revokeObjectURL(player.src);
  player.removeAttribute("src");
  player.load();
}

function hasPlayedEnough() {
  if (!player.hasAttribute("src")) return false;
  const ranges = player.played;
  let playedS = 0;
  for (let index = 0; index < ranges.length; index++) playedS += ranges.end(index) - ranges.start(index);
  return playedS >= Math.min(MIN_PLAYED_S, player.duration / 2);
}

function updateVoteControls() {
  if (!isScreenVisible("excerpt")) return;
  const canVote = hasPlayedEnough();
  const excerpt = test.excerpts[excerptIndex];
  if (canVote && excerpt.isUnplayable) { // Firefox reports an error when it loses its audio device, but keeps playing.
    excerpt.isUnplayable = false;
    setError(null);
  }
  for (const button of getById("choices").children) button.setAttribute("aria-disabled", !canVote);
  getById("retry").hidden = !excerpt.isUnplayable;
  const setPrompt = (text) => setTextOrHide(getById("prompt"), text);
  if (excerpt.isUnplayable) setPrompt("Press Next to skip it.");
  else if (canVote) setPrompt("Which genre fits it best?");
  else if (!player.hasAttribute("src")) setPrompt("Loading…");
  else setPrompt(player.paused ? "Play it before you vote." : "Listen first…");
}

function markUnplayable(cause) {
  test.excerpts[excerptIndex].isUnplayable = true;
  setError(`This excerpt cannot be played: ${cause}`);
  updateVoteControls();
}

async function playExcerpt(excerpt) {
  const startNavigationCount = navigationCount;
  try {
    const audio = await fetchBlob(`audio/${excerpt.id}`);
    if (navigationCount !== startNavigationCount) return;
    player.src = URL.createObjectURL(audio);
    player.play().catch(updateVoteControls); // The browser may block autoplay.
  } catch (error) {
    if (navigationCount === startNavigationCount) markUnplayable(error.message);
  }
}

function showExcerpt(index) {
  excerptIndex = Math.min(Math.max(index, 0), test.excerpts.length - 1);
  const excerpt = test.excerpts[excerptIndex];
  excerpt.isUnplayable = false;
  sessionStorage.setItem("excerpt", excerpt.id);
  showScreen("excerpt");
  getById("place").textContent = `Excerpt ${excerptIndex + 1} of ${test.excerpts.length}`;
  getById("progress").max = test.excerpts.length;
  getById("progress").value = test.excerpts.filter(({ vote }) => vote).length;
  [...getById("choices").children].forEach((button, genreIndex) => {
    button.setAttribute("aria-pressed", test.genres[genreIndex] === excerpt.vote);
  });
  getById("previous").disabled = excerptIndex === 0;
  updateVoteControls();
  playExcerpt(excerpt);
}

function showRestScreen(nextIndex) {
  showScreen("rest");
  sessionStorage.removeItem("excerpt");
  const endRest = () => {
    votesSinceRest = 0;
    showExcerpt(nextIndex);
  };
  let remainingS = test.rest_s;
  getById("countdown").textContent = remainingS;
  restTimer = setInterval(() => {
    remainingS -= 1;
    getById("countdown").textContent = remainingS;
    if (remainingS <= 0) endRest();
  }, 1000);
  onSingleClick(getById("skip"), endRest).focus();
}

function showDoneScreen() {
  showScreen("done");
  sessionStorage.removeItem("excerpt");
  const unplayedCount = test.excerpts.filter(({ vote }) => !vote).length;
  const text = `${unplayedCount} could not be played, and ${unplayedCount === 1 ? "has" : "have"} no vote.`;
  setTextOrHide(getById("unplayed"), unplayedCount ? text : null);
}

/** Shows the next excerpt that needs a vote, after a rest if one is due. */
function showNextPendingExcerpt() {
  const needsVote = (excerpt) => !excerpt.vote && !excerpt.isUnplayable;
  const pendingIndices = [...test.excerpts.keys()].filter((index) => needsVote(test.excerpts[index]));
  const nextIndex = pendingIndices.find((index) => index >= excerptIndex) ?? pendingIndices[0];
  if (nextIndex === undefined) showDoneScreen();
  else if (test.rest_s && votesSinceRest >= test.rest_every) showRestScreen(nextIndex);
  else showExcerpt(nextIndex);
}

function showNextExcerpt() {
  if (excerptIndex + 1 < test.excerpts.length) showExcerpt(excerptIndex + 1);
  else showNextPendingExcerpt();
}

const showPreviousExcerpt = () => showExcerpt(excerptIndex - 1);
const showCurrentExcerpt = () => showExcerpt(excerptIndex);

async function castVote(genre) {
  if (isSaving || !hasPlayedEnough()) return;
  const excerpt = test.excerpts[excerptIndex];
  const isRevote = Boolean(excerpt.vote);
  const startNavigationCount = navigationCount;
  isSaving = true;
  try {
    await fetchBlob("api/vote", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ listener: test.listener, excerpt: excerpt.id, genre }),
      signal: AbortSignal.timeout(VOTE_TIMEOUT_MS),
    });
  } catch (error) {
    return setError(`That vote was not saved: ${error.message}`);
  } finally {
    isSaving = false;
  }
  excerpt.vote = genre;
  if (!isRevote) votesSinceRest += 1;
  if (navigationCount !== startNavigationCount) return;
  if (isRevote) showNextExcerpt();
  else showNextPendingExcerpt();
}

function createGenreButton(genre, index) {
  const keyHint = SHORTCUT_KEYS[index] ? [createElement("kbd", {}, SHORTCUT_KEYS[index])] : [];
  return onSingleClick(createElement("button", {}, ...keyHint, genre), () => castVote(genre));
}

async function startTest(listenerName) {
  try {
    const body = await fetchBlob(`api/test?${new URLSearchParams({ listener: listenerName })}`);
    test = JSON.parse(await body.text());
  } catch (error) {
    return setError(`The test could not begin: ${error.message}`);
  }
  sessionStorage.setItem("listener", listenerName);
  getById("who").textContent = listenerName;
  getById("leave").hidden = false;
  getById("choices").replaceChildren(...test.genres.map(createGenreButton));
  const savedIndex = test.excerpts.findIndex(({ id }) => String(id) === sessionStorage.getItem("excerpt"));
  if (savedIndex >= 0) showExcerpt(savedIndex);
  else showNextPendingExcerpt();
}

function changeListener() {
  sessionStorage.clear();
  location.assign(".");
}

/** Returns the handler for `key` on the visible screen, or null. */
function getKeyHandler(key) {
  if (isScreenVisible("rest") || isScreenVisible("done")) return key === "ArrowLeft" ? showCurrentExcerpt : null;
  if (!isScreenVisible("excerpt")) return null;
  if (key === "ArrowLeft") return showPreviousExcerpt;
  if (key === "ArrowRight") return showNextExcerpt;
  if (key === " ") return () => (player.paused ? player.play().catch(updateVoteControls) : player.pause());
  const genre = key.length === 1 && test.genres[SHORTCUT_KEYS.indexOf(key.toLowerCase())];
  return genre ? () => castVote(genre) : null;
}

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const handler = getKeyHandler(event.key);
  // An auto-repeating Enter would click the focused button repeatedly.
  if (handler || (event.repeat && event.key === "Enter")) event.preventDefault();
  if (handler && !event.repeat) handler();
};

// The native audio controls consume all key events while they have the focus.
player.addEventListener("focusin", () => getById("excerpt").focus({ preventScroll: true }));
for (const type of ["timeupdate", "play", "pause"]) player.addEventListener(type, updateVoteControls);
player.onerror = () => markUnplayable("this browser could not play its sound");

getById("welcome").onsubmit = (event) => {
  event.preventDefault();
  startTest(getById("name").value);
};
getById("previous").onclick = showPreviousExcerpt;
getById("next").onclick = showNextExcerpt;
onSingleClick(getById("retry"), showCurrentExcerpt);
onSingleClick(getById("back"), showCurrentExcerpt);
onSingleClick(getById("review"), () => showExcerpt(0));
onSingleClick(getById("leave"), changeListener);
onSingleClick(getById("another"), changeListener);

getById("name").value = sessionStorage.getItem("listener") ?? "";
if (getById("name").value) startTest(getById("name").value);
