// Modal dialogs. The browser traps focus and closes them on Esc.

import { createElement } from "./dom.js";
import { createIconButton, createLocalized } from "./i18n.js";

/** Open a modal dialog. `closed` resolves to the argument of `close`, or undefined if dismissed. */
export function openDialog(title, ...content) {
  let result;
  const close = (value) => {
    result = value;
    dialog.close();
  };
  const heading = createLocalized("h2", title);
  const header = createElement(
    "header",
    {},
    heading,
    createIconButton("cross", "close", () => close()),
  );
  const dialog = createElement(
    "dialog",
    { "aria-label": heading.textContent },
    createElement("div", {}, header, ...content),
  );
  dialog.onmousedown = (event) => {
    // Only the backdrop is not covered by the content. A double click may have opened the dialog.
    if (event.target === dialog && event.detail < 2) close();
  };
  const closed = new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(result);
    };
  });
  document.body.append(dialog);
  dialog.showModal();
  return { close, closed };
}
