// A source's recent segments as a strip of blocks. Clicking a block shows its details below the strip.
import { createElement, formatTimestamp, reconcileChildren } from "./dom.js";
import { applyLabelStyle, formatLabel } from "./labels.js";
import { getSegmentKey, SegmentList } from "./segments.js";

const PADDING_PX = 10;
const MIN_BORDERED_WIDTH_PX = 5; // A narrower block is drawn without its left border.
const measureContext = document.createElement("canvas").getContext("2d");
measureContext.font = "12px system-ui, sans-serif"; // Must match .block in live.css.

/** Returns the longest caption that fits in `widthPx`. A label is never truncated. */
function selectCaption(segment, widthPx) {
  if (widthPx < 2 * PADDING_PX) return "";
  const labels = segment.labels.map(formatLabel);
  const labelText = segment.detail ? `${labels[0]}: ${segment.detail}` : labels.join(", ");
  const captions = [labelText, labels[0]];
  if (segment.track_id && segment.title) captions.unshift(...captions.map((text) => `${text} · ${segment.title}`));
  return captions.find((caption) => measureContext.measureText(caption).width + PADDING_PX < widthPx) ?? "";
}

function formatTooltip({ start_time: startTime, labels, category, detail, title }) {
  const labelText = labels.map(formatLabel).join(", ");
  const parts = [formatTimestamp(startTime), labelText, category !== labelText && category, detail, title];
  return parts.filter(Boolean).join(" · ");
}

export class Timeline {
  #blockByKey = new Map();
  #selectedKey = null;
  visibleLabels = [];

  constructor(sourceName) {
    this.strip = createElement("div", { className: "timeline", role: "group", ariaLabel: `Timeline of ${sourceName}` });
    this.details = createElement("ol", { className: "segments explanation", hidden: true });
    this.detailsList = new SegmentList(this.details);
    this.strip.onkeydown = (event) => {
      const siblingProperty = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" }[event.key];
      if (siblingProperty) event.target[siblingProperty]?.focus();
    };
  }

  setSegments(segments) {
    const previousBlocks = this.#blockByKey;
    this.#blockByKey = new Map();
    for (const segment of segments) {
      const key = getSegmentKey(segment);
      const button = previousBlocks.get(key)?.button ?? createElement("button", { className: "block" });
      button.onclick = () => this.#toggleSelection(key);
      button.title = formatTooltip(segment);
      button.ariaLabel = button.title;
      button.tabIndex = segment === segments.at(-1) ? 0 : -1;
      this.#blockByKey.set(key, { segment, button: applyLabelStyle(button, segment.labels[0]) });
    }
    reconcileChildren(this.strip, [...this.#blockByKey.values()].map((block) => block.button));
    this.#renderDetails();
  }

  /** Positions the blocks on an axis from `startTime` to `endTime`, in Unix time, that is `widthPx` wide. */
  drawBlocks(startTime, endTime, widthPx) {
    const toFraction = (time) => Math.min(Math.max((time - startTime) / (endTime - startTime), 0), 1);
    const labels = new Set();
    for (const { segment, button } of this.#blockByKey.values()) {
      const leftFraction = toFraction(segment.start_time);
      const widthFraction = toFraction(segment.open ? endTime : segment.end_time) - leftFraction;
      button.hidden = widthFraction <= 0;
      button.style.left = `${100 * leftFraction}%`;
      button.style.width = `${100 * widthFraction}%`;
      button.classList.toggle("thin", widthFraction * widthPx < MIN_BORDERED_WIDTH_PX);
      const caption = selectCaption(segment, widthFraction * widthPx);
      if (button.textContent !== caption) button.replaceChildren(createElement("span", {}, caption));
      if (widthFraction > 0) labels.add(segment.labels[0]);
    }
    this.visibleLabels = [...labels];
  }

  #toggleSelection(key) {
    this.#selectedKey = key === this.#selectedKey ? null : key;
    this.#renderDetails();
    this.detailsList.selectFirst();
  }

  #renderDetails() {
    const selectedBlock = this.#blockByKey.get(this.#selectedKey);
    for (const block of this.#blockByKey.values()) block.button.ariaPressed = block === selectedBlock;
    this.details.hidden = !selectedBlock;
    this.detailsList.render(selectedBlock ? [selectedBlock.segment] : []);
  }
}
