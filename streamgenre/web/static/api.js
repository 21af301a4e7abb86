// The HTTP client for the daemon.
import { registerLabelStyles } from "./labels.js";

const DEFAULT_TIMEOUT_MS = 20000;

/** The daemon responded with an error status. Any other error means that it did not respond. */
export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function fetchJson(url, options, timeoutMs) {
  const response = await fetch(url, { ...options, cache: "no-store", signal: AbortSignal.timeout(timeoutMs) });
  if (!response.ok) {
    const errorBody = await response.json().catch(() => ({}));
    throw new HttpError(response.status, errorBody.error ?? `the server answered ${response.status}`);
  }
  const body = await response.json();
  registerLabelStyles(body.paints ?? {});
  return body;
}

export function getJson(path, parameters = {}, timeoutMs = DEFAULT_TIMEOUT_MS) {
  return fetchJson(`${path}?${new URLSearchParams(parameters)}`, {}, timeoutMs);
}

export function postJson(path, body) {
  const headers = { "Content-Type": "application/json" };
  return fetchJson(path, { method: "POST", headers, body: JSON.stringify(body) }, DEFAULT_TIMEOUT_MS);
}

export function getErrorMessage(error) {
  return error instanceof HttpError ? error.message : "the daemon is not answering";
}
