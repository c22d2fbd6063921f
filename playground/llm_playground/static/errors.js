// API errors and their rendering.

import { createElement } from "./dom.js";
import { createLocalized, hasTranslation } from "./i18n.js";

export class ApiError extends Error {
  constructor({ message, code }, status = 0) {
    super(message);
    this.code = code;
    this.status = status; // 0 without a response, or after its stream has begun
  }
}

// Error codes and HTTP statuses that share another one's translation.
const ALIASES = {
  401: "no_key",
  404: "model_not_found",
  429: "busy",
  502: "unavailable",
  503: "unavailable",
  504: "unavailable",
  comparison_not_found: "round_ended",
  decided_comparison: "round_ended",
  model_load_failed: "model_down",
  no_ready_replica: "model_down",
  provider_rate_limited: "busy",
  replica_failed: "broken",
  waiting_room_full: "busy",
};

/** Render `error` as an alert in the user's language, with the server's message under "Details". */
export function renderError({ code, status, message }) {
  const translationKey = [code, status, status >= 400 && status < 500 ? "rejected" : "failed"]
    .map((name) => `error_${Object.hasOwn(ALIASES, name) ? ALIASES[name] : name}`)
    .find(hasTranslation);
  return createElement(
    "div.error",
    {},
    createLocalized("p", translationKey, {}, { role: "alert" }),
    message && createElement("details", {}, createLocalized("summary", "details"), message),
  );
}
