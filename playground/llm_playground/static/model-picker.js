// The model selector.

import { openDialog } from "./dialog.js";
import { createElement, createIcon } from "./dom.js";
import { createLocalized, localizeElement } from "./i18n.js";

const MAX_OPTIONS_WITHOUT_SEARCH = 6; // more than this get a search box

export class ModelPicker {
  model = null;
  selectedName = null; // kept while that model is missing from the catalog
  element = createElement("button.picker", { "aria-haspopup": "dialog", onclick: () => this.#open() });
  #models = [];
  #defaultIndex;
  #onChange;

  /** `defaultIndex` is the index of the initially selected model. */
  constructor(defaultIndex, onChange) {
    this.#defaultIndex = defaultIndex;
    this.#onChange = onChange;
  }

  updateCatalog(models) {
    this.#models = models;
    this.element.disabled = models.length < 2;
    this.selectModel(this.selectedName);
  }

  selectModel(name) {
    const defaultModel = this.#models[this.#defaultIndex];
    // A lone service lists its adapters only while it runs, but still accepts their names.
    const isStopped = this.#models.length === 1 && (defaultModel?.is_asleep || defaultModel?.is_down);
    const substitute = name && isStopped ? { ...defaultModel, name } : defaultModel;
    const model = this.#models.find((candidate) => candidate.name === name) ?? substitute ?? null;
    this.model = model;
    this.selectedName = name ?? defaultModel?.name;
    this.element.replaceChildren(...(model ? [renderModelLabel(model), createIcon("down")] : []));
    this.#onChange();
  }

  async #open() {
    const options = this.#models.map((model) => {
      const isSelected = model.name === this.model.name;
      const properties = {
        "aria-current": isSelected,
        autofocus: isSelected,
        onclick: () => dialog.close(model),
      };
      return createElement(
        "button",
        properties,
        renderModelLabel(model),
        createElement("span.help-text", {}, model.description),
      );
    });
    const list = createElement("div.options", { onkeydown: handleArrowKey }, options);
    const dialog = openDialog(
      "chooseModel",
      options.length > MAX_OPTIONS_WITHOUT_SEARCH && createSearchInput(options),
      list,
    );
    const selectedModel = await dialog.closed;
    if (selectedModel) this.selectModel(selectedModel.name);
  }
}

/** Return the translation key that says why `model` cannot answer at once, if there is a reason. */
export function getWaitReason(model) {
  if (model?.is_asleep) return "coldStart";
  return model?.is_loaded === false ? "loadingModel" : null;
}

/** Render a model's label. It always includes the name, because the title is untrusted. */
function renderModelLabel({ name, title, task, takes_images, is_asleep, is_down, is_loaded }) {
  return createElement(
    "span.model",
    {},
    createElement("strong", {}, name),
    title && createElement("span.title", {}, title),
    task !== "generate" && createLocalized("span.badge", `task_${task}`),
    takes_images && createLocalized("span.badge", "supportsImages"),
    is_asleep && createLocalized("span.badge", "scaledToZero"),
    is_down && createLocalized("span.badge.down", "down"),
    is_loaded && createLocalized("span.badge", "loaded"),
    is_loaded === false && !is_down && createLocalized("span.badge.muted", "notLoaded"),
  );
}

function createSearchInput(options) {
  const oninput = ({ target }) => {
    const query = target.value.trim().toLowerCase();
    for (const option of options) option.hidden = !option.textContent.toLowerCase().includes(query);
  };
  const i18nAttributes = { "data-label": "search", "data-placeholder": "search" };
  return localizeElement(
    createElement("input", { type: "search", autofocus: true, oninput, ...i18nAttributes }),
  );
}

function handleArrowKey(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const visibleOptions = [...event.currentTarget.children].filter((option) => !option.hidden);
  visibleOptions.at((visibleOptions.indexOf(event.target) + step) % visibleOptions.length).focus();
}
