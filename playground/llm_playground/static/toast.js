// A temporary notice, which can offer to undo the action that it reports.

import { getElement } from "./dom.js";
import { createIconButton, createLocalized } from "./i18n.js";

const DISPLAY_MILLISECONDS = 30_000;

const toast = getElement("toast");
let timer = null;

export function showToast(translationKey, undo) {
  const onclick = () => {
    hideToast();
    undo();
  };
  toast.replaceChildren(
    createLocalized("span", translationKey),
    undo ? createLocalized("button.primary", "undo", {}, { onclick }) : "",
    createIconButton("cross", "close", hideToast),
  );
  clearTimeout(timer);
  timer = setTimeout(hideToast, DISPLAY_MILLISECONDS);
}

export function hideToast() {
  toast.replaceChildren();
}
