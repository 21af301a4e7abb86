// Persists the controls in the URL and the scroll position in sessionStorage, so that Reload and Back restore both.
import { getById } from "./dom.js";

const CONTROL_ID_BY_PARAMETER = {
  filter: "search",
  span: "span",
  range: "range",
  from: "from",
  until: "until",
  playable: "playable",
};

const parameters = new URLSearchParams(location.search);
parameters.delete("token");
export const selectedSource = parameters.get("source");
export const isReviewView = parameters.get("view") === "review";
export const isTracksView = parameters.get("view") === "tracks";
export const isAuditView = parameters.get("view") === "audit";
export const selectedAudit = parameters.get("audit");
let isScrollRestored = false;

/** Returns this page's relative URL with `overrides` applied to its query. A null value removes the parameter. */
export function buildUrl(overrides = {}) {
  const query = new URLSearchParams(parameters);
  for (const [name, value] of Object.entries(overrides)) {
    if (value === null) query.delete(name);
    else query.set(name, value);
  }
  query.sort();
  return query.size ? `?${query}` : ".";
}

function bindControlToParameter(name, control) {
  const isCheckbox = control.type === "checkbox";
  const defaultValue = control.value;
  if (isCheckbox) control.checked = parameters.has(name);
  else control.value = parameters.get(name) ?? defaultValue;
  if (control.selectedIndex === -1) control.value = defaultValue;
  control.addEventListener("input", () => {
    const isSet = isCheckbox ? control.checked : control.value !== "";
    if (isSet) parameters.set(name, control.value);
    else parameters.delete(name);
    history.replaceState(null, "", buildUrl());
  });
}

const getScrollKey = () => `scroll ${buildUrl()}`;

/** Call this once the page has its full height, which is too late for the browser's own scroll restoration. */
export function restoreScroll() {
  if (isScrollRestored || !navigator.cookieEnabled) return; // Blocking cookies also blocks sessionStorage.
  scrollTo(0, Number(sessionStorage.getItem(getScrollKey())));
  isScrollRestored = true;
}

for (const [name, id] of Object.entries(CONTROL_ID_BY_PARAMETER)) bindControlToParameter(name, getById(id));
history.replaceState(null, "", buildUrl());
history.scrollRestoration = "manual";
addEventListener("pagehide", () => {
  if (isScrollRestored) sessionStorage.setItem(getScrollKey(), scrollY);
});
