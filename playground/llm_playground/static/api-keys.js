// API keys. A model's key is sent only to that model, because others may belong to other tenants.

import { openDialog } from "./dialog.js";
import { createElement, getElement } from "./dom.js";
import { createLocalized, localizeElement } from "./i18n.js";
import { sessionStore } from "./storage.js";
import { showToast } from "./toast.js";

export const SERVER_SCOPE = "";

let keys = new Map(sessionStore.get("keys"));
const clearKeysButton = getElement("clear-keys");
let pendingPrompt = Promise.resolve();

clearKeysButton.hidden = !keys.size;
clearKeysButton.onclick = () => {
  const previousKeys = keys;
  storeKeys([]);
  showToast("keysCleared", () => storeKeys([...previousKeys, ...keys]));
};

export const getApiKey = (scope) => keys.get(scope);

function storeKeys(entries) {
  keys = new Map(entries);
  sessionStore.set("keys", [...keys]);
  clearKeysButton.hidden = !keys.size;
}

/** Prompt for a key, and return whether there is a new one. Concurrent 401s share one dialog. */
export function requestApiKey(scope) {
  const rejectedKey = keys.get(scope);
  pendingPrompt = pendingPrompt.then(() => keys.get(scope) !== rejectedKey || openKeyDialog(scope));
  return pendingPrompt;
}

async function openKeyDialog(scope) {
  const properties = { type: "password", required: true, autofocus: true, autocomplete: "off" };
  const input = localizeElement(createElement("input", { ...properties, "data-label": "keyTitle" }));
  const form = createElement(
    "form.key-form",
    {},
    createLocalized("p", scope === SERVER_SCOPE ? "serverNeedsKey" : "modelNeedsKey", { model: scope }),
    keys.has(scope) && createLocalized("p.error", "keyRejected"),
    input,
    createLocalized("p.help-text", "keyHint"),
    createLocalized("button.primary", "submitKey"),
  );
  const dialog = openDialog("keyTitle", form);
  form.onsubmit = (event) => {
    event.preventDefault();
    dialog.close(input.value.trim());
  };
  const key = await dialog.closed;
  if (!key) return false;
  storeKeys([...keys, [scope, key]]);
  return true;
}
