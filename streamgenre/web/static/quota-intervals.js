// Draws each quota's interval over the shares that meet the quota, on an axis from 0 to 100%.
import { createElement } from "./dom.js";

function setExtent(element, [low, high]) {
  element.style.left = `${100 * low}%`;
  element.style.width = `${100 * (high - low)}%`;
}

function createQuotaElement() {
  const createPart = (className, ...children) => createElement("div", { className }, ...children);
  const axis = createPart("share-axis", createPart("allowed"), createPart("interval"));
  const parts = [createPart("heading"), createPart("terms soft"), axis, createPart("figures"), createPart("note")];
  return createElement("li", {}, ...parts);
}

function renderQuota(element, quota) {
  const getPart = (className) => element.querySelector(`.${className}`);
  element.className = `quota ${quota.style}`;
  getPart("heading").textContent = `${quota.name}: ${quota.verdict}`;
  getPart("terms").textContent = quota.terms;
  getPart("figures").textContent = quota.figures;
  getPart("note").textContent = quota.reason;
  setExtent(getPart("allowed"), quota.allowed_range);
  setExtent(getPart("interval"), quota.interval);
}

/** Reuses the list's items, so that an interval's change is animated. */
export function renderQuotaIntervals(listElement, quotas) {
  while (listElement.children.length > quotas.length) listElement.lastElementChild.remove();
  while (listElement.children.length < quotas.length) listElement.append(createQuotaElement());
  quotas.forEach((quota, index) => renderQuota(listElement.children[index], quota));
}
