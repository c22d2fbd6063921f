// HTTP client. Paths are relative, so the page works under any URL prefix.

import { SERVER_SCOPE, getApiKey, requestApiKey } from "./api-keys.js";
import { ApiError } from "./errors.js";

export const MODELS_PATH = "playground/models";
const POLL_TIMEOUT_MILLISECONDS = 30_000;

/** Send a GET, or a POST if `body` is given, and return the JSON response. */
export async function fetchJson(path, body, signal) {
  const response = await fetchWithAuth(path, body, signal);
  return response.json().catch(() => {
    throw new ApiError({ code: "unavailable" }); // such as a proxy's sign-in page
  });
}

/** GET `path` without prompting for a key. Return the JSON response, or null after any failure. */
export function pollJson(path) {
  return sendRequest(path, undefined, AbortSignal.timeout(POLL_TIMEOUT_MILLISECONDS))
    .then((response) => (response.ok ? response.json() : null))
    .catch(() => null);
}

/** POST `body` and yield the response's server-sent events. */
export async function* streamEvents(path, body, signal) {
  const response = await fetchWithAuth(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError({ code: "broken" });
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new ApiError(event.error);
      yield event;
    }
  }
}

async function fetchWithAuth(path, body, signal) {
  for (;;) {
    const response = await sendRequest(path, body, signal);
    if (response.ok) return response;
    if (response.status !== 401) throw await parseErrorResponse(response);
    // If the server's key can list the models, the 401 came from the model.
    const scope = body?.model && (await sendRequest(MODELS_PATH)).status !== 401 ? body.model : SERVER_SCOPE;
    if (!(await requestApiKey(scope))) throw new ApiError({ code: "no_key" }, response.status);
  }
}

async function sendRequest(path, body, signal) {
  const headers = Object.entries({
    "content-type": body && !body.file && "application/json",
    authorization: buildAuthHeader(SERVER_SCOPE),
    "x-llmservice-model-authorization": buildAuthHeader(body?.model),
    "x-llmservice-fail-fast": "true",
  }).filter(([, value]) => value);
  try {
    return await fetch(path, { method: body ? "POST" : "GET", headers, body: encodeBody(body), signal });
  } catch {
    throw new ApiError({ code: "unreachable" });
  }
}

/** Encode `body` as JSON, or as a multipart form if it has a `file`. */
function encodeBody(body) {
  if (!body?.file) return JSON.stringify(body);
  const form = new FormData();
  for (const [name, value] of Object.entries(body)) form.append(name, value);
  return form;
}

/** Return the Authorization value as UTF-8 bytes, because a header must be a byte string. */
function buildAuthHeader(scope) {
  const key = getApiKey(scope);
  return key && String.fromCharCode(...new TextEncoder().encode(`Bearer ${key}`));
}

async function parseErrorResponse(response) {
  const errorBody = await response.json().catch(() => null);
  const message = `HTTP ${response.status} ${response.statusText}`;
  return new ApiError(errorBody?.error ?? { message }, response.status);
}
