// The page polls instead of holding a connection open, since a browser allows only six per host across all tabs.

const HIDDEN_INTERVAL_MS = 15000;
const MAX_BACKOFF_MS = 60000;

/** Runs a task repeatedly, never concurrently, and less often while the tab is hidden. The task handles its errors. */
export class Poller {
  #task;
  #intervalMs;
  #backoffFactor;
  #timer;
  #isRunning = false;
  #isRequested = false;

  /** The delay is at least `backoffFactor` times the task's duration, up to MAX_BACKOFF_MS, to limit server load. */
  constructor(task, intervalMs, backoffFactor = 0) {
    this.#task = task;
    this.#intervalMs = intervalMs;
    this.#backoffFactor = backoffFactor;
    document.addEventListener("visibilitychange", () => document.hidden || this.pollNow());
  }

  /** Runs the task immediately, or as soon as the run in progress ends, and then schedules the next run. */
  async pollNow() {
    this.#isRequested = true;
    if (this.#isRunning) return;
    clearTimeout(this.#timer);
    this.#isRunning = true;
    const startMs = performance.now();
    try {
      while (this.#isRequested) {
        this.#isRequested = false;
        await this.#task();
      }
    } finally {
      this.#isRunning = false;
      const backoffMs = Math.min(this.#backoffFactor * (performance.now() - startMs), MAX_BACKOFF_MS);
      const intervalMs = document.hidden ? HIDDEN_INTERVAL_MS : this.#intervalMs;
      this.#timer = setTimeout(() => this.pollNow(), Math.max(backoffMs, intervalMs));
    }
  }
}
