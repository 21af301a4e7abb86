// DOM and formatting helpers for both pages. Text is only ever inserted as text nodes, never as HTML.

const TIME_FORMAT = new Intl.DateTimeFormat([], { hourCycle: "h23", timeStyle: "medium" });
const DATE_TIME_FORMAT = new Intl.DateTimeFormat([], { hourCycle: "h23", timeStyle: "medium", dateStyle: "medium" });
const renderKeys = new WeakMap();

export const getById = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Formats a duration as m:ss, or as h:mm:ss from one hour. */
export function formatDuration(seconds) {
  const wholeSeconds = Math.round(seconds);
  const padDigits = (value) => String(value).padStart(2, "0");
  const minutes = Math.floor(wholeSeconds / 60);
  if (minutes < 60) return `${minutes}:${padDigits(wholeSeconds % 60)}`;
  return `${Math.floor(minutes / 60)}:${padDigits(minutes % 60)}:${padDigits(wholeSeconds % 60)}`;
}

/** Formats a Unix time in the browser's time zone, with the date unless it is today. */
export function formatTimestamp(timestamp) {
  const date = new Date(timestamp * 1000);
  return (date.toDateString() === new Date().toDateString() ? TIME_FORMAT : DATE_TIME_FORMAT).format(date);
}

/** Sets the element's text, and hides the element if `text` is empty or null. */
export function setTextOrHide(element, text) {
  if (element.textContent !== (text ?? "")) element.textContent = text;
  element.hidden = !text;
}

/** Rebuilds the element's children only if `dependencies` changed, so that a text selection survives polling. */
export function renderIfChanged(element, dependencies, createChildren) {
  const key = JSON.stringify(dependencies);
  if (renderKeys.get(element) !== key) element.replaceChildren(...createChildren());
  renderKeys.set(element, key);
}

/** Like replaceChildren, but does not move children that are already in position, so that they keep the focus. */
export function reconcileChildren(parent, children) {
  const childSet = new Set(children);
  for (const child of [...parent.children]) if (!childSet.has(child)) child.remove();
  let nextChild = parent.firstElementChild;
  for (const child of children) {
    if (child === nextChild) nextChild = nextChild.nextElementSibling;
    else parent.insertBefore(child, nextChild);
  }
}

/** Sets a click handler that ignores the second click of a double click, which may hit a newly shown button. */
export function onSingleClick(button, handler) {
  button.onclick = (event) => {
    if (event.detail <= 1) handler(event);
  };
  return button;
}
