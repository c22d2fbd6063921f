// Copy buttons.

import { createElement, createIcon } from "./dom.js";
import { announce, createIconButton } from "./i18n.js";

const CONFIRMATION_MILLISECONDS = 1500;

export function createCopyButton(getText) {
  const button = createIconButton("copy", "copy", async () => {
    await (navigator.clipboard?.writeText(getText()) ?? copyBySelection(getText(), button));
    announce("copied");
    button.replaceChildren(createIcon("check"));
    setTimeout(() => button.replaceChildren(createIcon("copy")), CONFIRMATION_MILLISECONDS);
  });
  return button;
}

/** Copy without the Clipboard API, which is unavailable over plain HTTP. */
function copyBySelection(text, button) {
  const textarea = createElement("textarea.visually-hidden", { value: text, readOnly: true });
  button.after(textarea);
  textarea.select();
  document.execCommand("copy");
  textarea.remove();
  button.focus();
}
