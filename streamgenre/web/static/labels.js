// Renders labels in the colours that the daemon assigns. A colour always comes with text, so it is never the only cue.
import { createElement } from "./dom.js";

const labelStyles = new Map();

export function registerLabelStyles(stylesByLabel) {
  for (const [label, style] of Object.entries(stylesByLabel)) labelStyles.set(label, style);
}

export const formatLabel = (label) => (label === "dead_air" ? "dead air" : label);
export const getLabelColour = (label) => labelStyles.get(label)?.colour;

/** Colours the element for `label`, and returns it. */
export function applyLabelStyle(element, label) {
  const style = labelStyles.get(label);
  element.style.backgroundColor = style?.colour;
  element.style.color = style?.ink;
  element.classList.toggle("hatched", Boolean(style?.hatched));
  return element;
}

export function createChip(label) {
  return applyLabelStyle(createElement("span", { className: "chip" }, formatLabel(label)), label);
}

/** Only a song needs this text, because an advert's or a jingle's category is its label. */
export function createCategoryText(category) {
  return category === "song" ? createElement("span", { className: "category note" }, category) : "";
}

export const formatPlayCount = (count) => `${count.toLocaleString()} ${count === 1 ? "play" : "plays"}`;

export function createConfidenceText(confidence) {
  if (confidence === null) return "";
  const title = "The chance that the first genre is right";
  return createElement("span", { className: "confidence soft", title }, `${Math.round(100 * confidence)}% sure`);
}
