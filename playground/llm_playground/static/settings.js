// The system prompt and sampling. Only what the user has set is sent.

import { getElement } from "./dom.js";
import { registerTabState } from "./tab-state.js";
import { showToast } from "./toast.js";

const FALLBACK_DEFAULTS = { temperature: 0.7, top_p: 1 };

const panel = getElement("settings");
const toggle = getElement("show-settings");
const form = panel.querySelector("form");
const numberInputs = [...form.querySelectorAll("[type=number]")];
const fields = [getElement("system"), ...numberInputs];
const wideViewport = matchMedia("(min-width: 70rem)");
let defaults = {};

/** Return the settings. If a field is invalid, show it and return null. */
export function readSettings() {
  if (!form.checkValidity()) {
    setPanelVisible(true);
    form.reportValidity();
    return null;
  }
  const samplingEntries = numberInputs
    .filter((input) => input.value)
    .map((input) => [input.id, input.valueAsNumber]);
  return { system: getElement("system").value.trim(), sampling: Object.fromEntries(samplingEntries) };
}

/** Move unset sliders to the defaults of `model`. */
export function showModelDefaults(model) {
  defaults = model ?? {};
  syncSliders();
}

const getFieldValues = () => Object.fromEntries(fields.map(({ id, value }) => [id, value]));

function setFieldValues(values) {
  for (const field of fields) field.value = values[field.id] ?? "";
  syncSliders();
}

function syncSliders() {
  for (const slider of form.querySelectorAll("[type=range]")) {
    const { id, value } = slider.previousElementSibling;
    slider.value = value || (defaults[id] ?? FALLBACK_DEFAULTS[id]);
    slider.classList.toggle("unset", !value);
  }
}

function setPanelVisible(isVisible) {
  panel.hidden = !isVisible;
  toggle.setAttribute("aria-expanded", isVisible);
}

function closePanel() {
  setPanelVisible(false);
  toggle.focus();
}

form.oninput = ({ target }) => {
  if (target.type === "range") target.previousElementSibling.value = target.value;
  syncSliders();
};
form.onreset = (event) => {
  event.preventDefault();
  const values = getFieldValues();
  setFieldValues({});
  if (Object.values(values).some(Boolean)) showToast("settingsCleared", () => setFieldValues(values));
};
form.onsubmit = (event) => event.preventDefault();
panel.onkeydown = (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  event.stopPropagation(); // elsewhere, Esc stops the reply
  closePanel();
};
toggle.onclick = () => {
  setPanelVisible(panel.hidden);
  if (!panel.hidden) getElement("system").focus();
};
getElement("hide-settings").onclick = closePanel;
wideViewport.onchange = () => setPanelVisible(wideViewport.matches);
setPanelVisible(wideViewport.matches);
setFieldValues(registerTabState("settings", getFieldValues) ?? {});
