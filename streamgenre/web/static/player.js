// Plays one excerpt at a time, for the segment lists and the audit.
import { getById } from "./dom.js";

const player = getById("player");
let current = null; // The listener of the excerpt that is playing.

export function stopPlayback() {
  player.pause();
  current?.onStop();
  current = null;
}

/** Plays the excerpt that the /api/excerpt `parameters` select, unless the browser blocks autoplay. */
export function playExcerpt(parameters, listener) {
  stopPlayback();
  current = listener;
  player.src = `api/excerpt?${new URLSearchParams(parameters)}`;
  player.play().catch((error) => {
    if (current !== listener) return;
    stopPlayback();
    if (error.name !== "NotAllowedError") listener.onError();
  });
}

player.onended = stopPlayback;
player.ontimeupdate = () => current?.onProgress?.(player.currentTime / player.duration || 0);
