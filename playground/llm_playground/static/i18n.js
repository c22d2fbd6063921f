// Localization. Translation keys are kept in data attributes, so the language can change without a reload.

import { createElement, createIcon, getElement } from "./dom.js";
import { preferenceStore } from "./storage.js";
import en from "./languages/en.js";
import zh from "./languages/zh.js";

const LOCALIZED_SELECTOR = "[data-text], [data-label], [data-placeholder]";
let isChinese = (preferenceStore.get("language") ?? navigator.language).startsWith("zh");

export function translate(translationKey, values = {}) {
  const translations = isChinese ? zh : en;
  const singular = values.count === 1 && translations[`${translationKey}_one`];
  return (singular || translations[translationKey]).replace(/\{(\w+)\}/g, (_, key) => values[key]);
}

export const hasTranslation = (translationKey) => Object.hasOwn(en, translationKey);

/** Create an element whose text is the translation of `translationKey`. */
export function createLocalized(selector, translationKey, values = {}, properties = {}) {
  const i18nAttributes = { "data-text": translationKey, "data-values": JSON.stringify(values) };
  return localizeElement(createElement(selector, { ...i18nAttributes, ...properties }));
}

export function createIconButton(iconName, label, onclick) {
  const properties = { type: "button", "data-label": label, onclick };
  return localizeElement(createElement("button.ghost", properties, createIcon(iconName)));
}

export function localizeElement(element) {
  const { text, label, placeholder, values } = element.dataset;
  if (text) element.textContent = translate(text, JSON.parse(values ?? "{}"));
  if (label) element.setAttribute("aria-label", translate(label));
  if (label && element.matches("button")) element.title = translate(label);
  if (placeholder) element.placeholder = translate(placeholder);
  return element;
}

export function localizePage() {
  document.documentElement.lang = isChinese ? "zh-CN" : "en";
  document.querySelectorAll(LOCALIZED_SELECTOR).forEach(localizeElement);
}

export function toggleLanguage() {
  isChinese = !isChinese;
  preferenceStore.set("language", isChinese ? "zh" : "en");
  localizePage();
}

/** Announce a translated message to screen readers. */
export function announce(translationKey, values) {
  getElement("announcer").replaceChildren(createLocalized("span", translationKey, values));
}
