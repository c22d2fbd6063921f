// Image attachments of the draft message.

import { createElement, getElement } from "./dom.js";
import { createIconButton, createLocalized } from "./i18n.js";
import { registerTabState } from "./tab-state.js";

const MAX_IMAGE_COUNT = 4;
const MAX_IMAGE_MIB = 20;
const MAX_DIMENSION_PIXELS = 1568; // models downscale larger images anyway, and each turn resends them
const MAX_PNG_URL_LENGTH = 2 ** 20;

const previewList = getElement("attachments");
const fileInput = getElement("files");
const button = getElement("attach");
const errorElement = getElement("composer-error");

const getPreviews = () => Array.from(previewList.querySelectorAll("img"), ({ src, alt }) => ({ src, alt }));

export const getAttachedImages = () => getPreviews().map(({ src }) => src);

export function setImagesAllowed(areAllowed) {
  button.hidden = !areAllowed;
}

/** Return whether the attached images can be sent, and show an error if not. */
export function validateImages() {
  const isValid = !button.hidden || !getAttachedImages().length;
  if (!isValid) showError("imagesUnsupported");
  return isValid;
}

export function clearImages() {
  previewList.replaceChildren();
  errorElement.hidden = true;
}

export async function attachImages(files) {
  errorElement.hidden = true;
  for (const file of files) {
    const { name, size } = file;
    if (button.hidden) return showError("imagesUnsupported");
    if (size > MAX_IMAGE_MIB * 2 ** 20) return showError("imageTooLarge", { name, size: MAX_IMAGE_MIB });
    const src = await encodeDataUrl(file).catch(() => null);
    if (!src) return showError("notAnImage", { name });
    if (getAttachedImages().length >= MAX_IMAGE_COUNT)
      return showError("tooManyImages", { count: MAX_IMAGE_COUNT });
    appendPreview({ src, alt: name });
  }
}

function appendPreview(properties) {
  const remove = createIconButton("cross", "removeImage", () => item.remove());
  const item = createElement("span", {}, createElement("img", properties), remove);
  previewList.append(item);
}

/** Re-encode `file` as a data URL, which applies its EXIF orientation and strips its metadata. */
async function encodeDataUrl(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MAX_DIMENSION_PIXELS / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((dimension) => Math.ceil(dimension * scale));
  const canvas = createElement("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  const pngUrl = canvas.toDataURL("image/png");
  return pngUrl.length <= MAX_PNG_URL_LENGTH ? pngUrl : canvas.toDataURL("image/jpeg", 0.9);
}

function showError(name, values) {
  errorElement.replaceChildren(createLocalized("span", name, values));
  errorElement.hidden = false;
}

registerTabState("images", getPreviews)?.forEach(appendPreview);
button.onclick = () => fileInput.click();
fileInput.onchange = () => {
  attachImages([...fileInput.files]);
  fileInput.value = "";
};
