// The text of a row in a list of segments or tracks: its time or plays, its labels and their origin, and its title.
import { createElement, formatDuration, formatTimestamp } from "./dom.js";
import { createCategoryText, createChip, createConfidenceText, formatLabel, formatPlayCount } from "./labels.js";

const createNote = (text) => createElement("span", { className: "note" }, text);

function createOriginText(segment, confirmedLabels) {
  const { labels, model_labels: modelLabels, label_origin: labelOrigin } = segment;
  if (labelOrigin === "library") return createNote("from the library's tags");
  if (!segment.corrected) return createConfidenceText(segment.confidence);
  // A track's pooled labels, which the user confirms, can differ from the model's labels for this play.
  const isConfirmed = [modelLabels, confirmedLabels].some((other) => other?.join() === labels.join());
  const text = isConfirmed ? "✓ confirmed" : `✎ corrected from ${modelLabels.map(formatLabel).join(", ")}`;
  const scopeText = segment.track_id && labelOrigin === "play" ? " (this play only)" : "";
  return createElement("span", { className: "verdict" }, text + scopeText);
}

function createTimeElements(segment) {
  const { start_time: startTime, end_time: endTime, play_count: playCount } = segment;
  const durationText = segment.open ? "ongoing" : formatDuration(endTime - startTime);
  const time = createElement("span", { className: "when" }, `${formatTimestamp(startTime)} · ${durationText}`);
  if (!playCount) return [time];
  time.classList.add("soft");
  time.title = "The latest play";
  const totalsText = `${formatPlayCount(playCount)} · ${formatDuration(segment.airtime_s)}`;
  return [createElement("span", { className: "plays", title: "Plays and airtime in this range" }, totalsText), time];
}

/** `confirmedLabels` are the labels that the user has confirmed in this row, if any. */
export function createSummaryElements(segment, showSource, confirmedLabels) {
  const { labels, category, detail, source, track_id: trackId } = segment;
  const title = segment.title ?? (trackId && `track ${trackId}`);
  const originText = createOriginText(segment, confirmedLabels);
  const labelNodes = [...labels.map(createChip), detail ?? "", createCategoryText(category), originText];
  if (!segment.open && segment.id === null && segment.kind !== "outage") labelNodes.push(createNote("(not final yet)"));
  return [
    ...createTimeElements(segment),
    createElement("span", { className: "heard" }, ...labelNodes),
    createElement("bdi", { className: "title soft" }, [showSource && source, title].filter(Boolean).join(" · ")),
  ];
}
