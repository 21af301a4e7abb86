// The chart of a source's recent scores: one lane per top-scoring label, and one bar per second.
import { getJson } from "./api.js";
import { getById, setTextOrHide } from "./dom.js";
import { getLabelColour } from "./labels.js";

const CHART_SPAN_S = 300;
const MAX_LANE_COUNT = 8;
const LANE_HEIGHT_PX = 30;
const VALUE_WIDTH_PX = 34;
const TIMEOUT_MS = 5000;

function drawChart(canvas, { times, scores }, serverTime) {
  const sumScores = (label) => scores[label].reduce((sum, score) => sum + score, 0);
  const topLabels = Object.keys(scores).sort((a, b) => sumScores(b) - sumScores(a)).slice(0, MAX_LANE_COUNT).sort();
  const widthPx = canvas.clientWidth;
  canvas.style.height = `${LANE_HEIGHT_PX * topLabels.length}px`;
  canvas.width = widthPx * devicePixelRatio;
  canvas.height = LANE_HEIGHT_PX * topLabels.length * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "12px system-ui, sans-serif";
  const marginPx = Math.min(Math.max(...topLabels.map((label) => context.measureText(label).width)) + 8, widthPx / 3);
  const pxPerSecond = (widthPx - marginPx - VALUE_WIDTH_PX) / CHART_SPAN_S;
  const style = getComputedStyle(canvas);
  topLabels.forEach((label, laneIndex) => {
    const baselinePx = LANE_HEIGHT_PX * (laneIndex + 1) - 1;
    context.fillStyle = style.getPropertyValue("--border");
    context.fillRect(0, baselinePx, widthPx, 1);
    context.fillStyle = style.color;
    context.fillText(label, 0, baselinePx - 8, marginPx - 4);
    context.fillText(scores[label].at(-1).toFixed(2), widthPx - VALUE_WIDTH_PX + 6, baselinePx - 8);
    context.fillStyle = getLabelColour(label);
    times.forEach((time, index) => {
      const offsetS = time - 1 - (serverTime - CHART_SPAN_S);
      if (offsetS <= 0) return;
      const heightPx = (LANE_HEIGHT_PX - 3) * scores[label][index];
      context.fillRect(marginPx + offsetS * pxPerSecond, baselinePx - heightPx, pxPerSecond + 0.6, heightPx);
    });
  });
}

export async function updateScores(source, liveState) {
  const [card] = liveState.sources;
  const hasAudio = Boolean(card) && card.level_db !== null;
  getById("scores-card").hidden = !card;
  getById("scores").hidden = !hasAudio;
  setTextOrHide(getById("no-scores"), hasAudio ? "" : "There are no scores while no audio arrives.");
  const series = hasAudio && (await getJson("api/scores", { source }, TIMEOUT_MS).catch(() => null));
  if (series) drawChart(getById("scores"), series, liveState.time);
}
