// The message input form.

import {
  attachImages,
  clearImages,
  getAttachedImages,
  setImagesAllowed,
  validateImages,
} from "./attachments.js";
import { getElement } from "./dom.js";
import { readSettings } from "./settings.js";
import { registerTabState } from "./tab-state.js";
import { hideToast } from "./toast.js";

const form = getElement("composer");
const textarea = getElement("message");
const hasKeyboard = matchMedia("(hover: hover)");
let view = null;

/** Send later messages to `activeView`. If it is null, hide the form. */
export function bindComposer(activeView) {
  view = activeView;
  form.hidden = !view;
  if (!view) return;
  getElement("send").hidden = view.thread.isBusy;
  getElement("stop").hidden = !view.thread.isBusy;
  setImagesAllowed(view.supportsImages);
  resizeTextarea();
  if (document.activeElement === document.body && getSelection().isCollapsed) focusComposer();
}

export function focusComposer() {
  if (hasKeyboard.matches) textarea.focus(); // an on-screen keyboard would cover the page
}

/** Send `text`, and leave the draft as it is. */
export function submitSuggestion(text) {
  if (readSettings()) sendMessage({ text, images: [] });
}

function submitMessage() {
  const [text, images] = [textarea.value.trim(), getAttachedImages()];
  if (view.thread.isBusy || !(text || images.length) || !validateImages() || !readSettings()) return;
  textarea.value = "";
  resizeTextarea();
  clearImages();
  sendMessage({ text, images });
}

function sendMessage(message) {
  hideToast(); // undoing "New chat" would now erase this message
  view.send(message);
  focusComposer();
}

function resizeTextarea() {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

function handleFileTransfer(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  attachImages([...files]);
}

textarea.value = registerTabState("draft", () => textarea.value) ?? "";
form.onsubmit = (event) => {
  event.preventDefault();
  submitMessage();
};
textarea.oninput = resizeTextarea;
textarea.onkeydown = (event) => {
  // During IME composition, Enter selects a candidate. Safari reports that only as keyCode 229.
  const isComposing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || isComposing || !hasKeyboard.matches) return;
  event.preventDefault();
  submitMessage();
};
textarea.onpaste = (event) => {
  // Office applications put an image of the copied text on the clipboard too.
  if (!event.clipboardData.types.includes("text/plain")) handleFileTransfer(event, event.clipboardData);
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => handleFileTransfer(event, event.dataTransfer);
getElement("stop").onclick = () => {
  view.thread.stop();
  focusComposer();
};
document.addEventListener("keydown", (event) => {
  const isDialogOpen = document.querySelector("dialog");
  if (event.key === "Escape" && !event.isComposing && !isDialogOpen) view?.thread.stop();
});
