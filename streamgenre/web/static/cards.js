// The source cards: each shows a source's state, level, current labels and timeline.
import { getJson, HttpError } from "./api.js";
import { correctionEvents } from "./corrections.js";
import { createElement, getById, reconcileChildren, renderIfChanged, setTextOrHide } from "./dom.js";
import { createCategoryText, createChip, createConfidenceText, formatLabel } from "./labels.js";
import { Poller } from "./poller.js";
import { Timeline } from "./timeline.js";
import { buildUrl } from "./url-state.js";

const MIN_LEVEL_DB = -70;
const MAX_TIMELINE_COUNT = 60; // Per request, as in views.py.
const POLL_INTERVAL_MS = 1000;
const TIMEOUT_MS = 8000;
const TIMELINE_TTL_MS = 10000; // Imports and other users' corrections change a timeline without changing its revision.

class Card {
  constructor(name) {
    this.name = name;
    this.link = createElement("a", { className: "name", title: name }, name);
    this.stateText = createElement("span");
    this.meter = createElement("meter", { min: MIN_LEVEL_DB, max: 0, ariaLabel: "level" });
    this.levelText = createElement("span");
    this.nowPlaying = createElement("span", { className: "now" });
    this.timeline = new Timeline(name);
    const level = createElement("span", { className: "level" }, this.meter, " ", this.levelText);
    const children = [this.link, this.stateText, level, this.nowPlaying, this.timeline.strip, this.timeline.details];
    this.section = createElement("section", { className: "card source" }, ...children);
    this.isVisible = false;
    this.timelineCache = null;
  }

  render(viewModel, pageUrl) {
    this.viewModel = viewModel;
    if (this.pageUrl !== pageUrl) this.link.href = buildUrl({ source: this.name });
    this.pageUrl = pageUrl;
    this.renderState(viewModel.state);
    const { labels, category, confidence, note, alerts } = viewModel;
    renderIfChanged(this.nowPlaying, [labels, category, confidence, note, alerts], () => [
      ...alerts.map((rule) => createElement("span", { className: "chip raised" }, `${formatLabel(rule)} alert`)),
      ...labels.map(createChip),
      createCategoryText(category),
      createConfidenceText(confidence),
      createElement("span", { className: "title", title: note }, note),
    ]);
  }

  renderState(state) {
    if (state === this.renderedState) return;
    this.renderedState = state;
    this.stateText.className = `state ${state}`;
    this.stateText.textContent = formatLabel(state);
  }

  renderLevel(levelDb) {
    this.meter.value = levelDb ?? MIN_LEVEL_DB;
    this.levelText.textContent = levelDb === null ? "" : `${levelDb} dB`;
  }

  isTimelineStale(spanS) {
    const cache = this.timelineCache;
    return cache?.revision !== this.viewModel.revision || cache.spanS !== spanS || performance.now() > cache.expiryMs;
  }
}

/** All cards. Levels and timelines are updated only for those in or near the viewport. */
export class CardList {
  #cardByName = new Map();
  #cardBySection = new WeakMap();
  #listedCards = [];
  #serverTime = null; // Null while the daemon is unreachable.
  #timelinePoller = new Poller(() => this.#loadTimelines(), POLL_INTERVAL_MS);
  #observer = new IntersectionObserver((entries) => this.#updateVisibility(entries), { rootMargin: "200px" });

  constructor() {
    getById("span").addEventListener("input", () => this.#refreshVisibleCards());
    correctionEvents.addEventListener("saved", () => {
      for (const card of this.#cardByName.values()) card.timelineCache = null; // Any source may have played the track.
      this.#refreshVisibleCards();
    });
  }

  render({ sources, time }) {
    this.#serverTime = time;
    this.#listedCards = sources.map(({ source }) => this.#cardByName.get(source) ?? this.#addCard(source));
    const pageUrl = buildUrl();
    this.#listedCards.forEach((card, index) => card.render(sources[index], pageUrl));
    reconcileChildren(getById("sources"), this.#listedCards.map((card) => card.section));
    getById("axis-start").parentElement.hidden = !sources.length;
    this.#refreshVisibleCards();
  }

  /** Shows every source's state as unknown until the next render. */
  markStale() {
    this.#serverTime = null;
    for (const card of this.#listedCards) {
      card.renderState("unknown");
      card.renderLevel(null);
    }
  }

  #addCard(name) {
    const card = new Card(name);
    this.#cardByName.set(name, card);
    this.#cardBySection.set(card.section, card);
    this.#observer.observe(card.section);
    return card;
  }

  #updateVisibility(entries) {
    for (const entry of entries) this.#cardBySection.get(entry.target).isVisible = entry.isIntersecting;
    this.#refreshVisibleCards();
  }

  #getVisibleCards() {
    return this.#serverTime === null ? [] : this.#listedCards.filter((card) => card.isVisible);
  }

  #refreshVisibleCards() {
    this.#drawVisibleCards();
    this.#timelinePoller.pollNow();
  }

  #drawVisibleCards() {
    if (this.#serverTime === null) return;
    const cards = this.#getVisibleCards();
    const widthPx = cards[0]?.timeline.strip.clientWidth;
    for (const card of cards) {
      card.renderLevel(card.viewModel.level_db);
      card.timeline.drawBlocks(this.#serverTime - getById("span").value, this.#serverTime, widthPx);
    }
    const labels = [...new Set(cards.flatMap((card) => card.timeline.visibleLabels))].sort();
    renderIfChanged(getById("legend"), labels, () => labels.map(createChip));
    setTextOrHide(getById("axis-start"), `${getById("span").selectedOptions[0].text} ago`);
  }

  async #loadTimelines() {
    const spanS = getById("span").value;
    const cards = this.#getVisibleCards().filter((card) => card.isTimelineStale(spanS)).slice(0, MAX_TIMELINE_COUNT);
    if (!cards.length) return;
    const expiryMs = performance.now() + TIMELINE_TTL_MS;
    for (const card of cards) card.timelineCache = { revision: card.viewModel.revision, spanS, expiryMs };
    try {
      const parameters = [["seconds", spanS], ...cards.map((card) => ["source", card.name])];
      const { timelines, problem } = await getJson("page/timelines", parameters, TIMEOUT_MS);
      cards.forEach((card, index) => card.timeline.setSegments(timelines[index]));
      setTextOrHide(getById("timeline-problem"), problem && `Earlier segments are missing: ${problem}`);
    } catch (error) {
      if (!(error instanceof HttpError)) for (const card of cards) card.timelineCache = null;
    }
    this.#drawVisibleCards();
  }
}
