// The view of models that embed, rerank or transcribe.

import { createElement } from "./dom.js";
import { renderError } from "./errors.js";
import { createLocalized } from "./i18n.js";
import { ModelPicker, getWaitReason } from "./model-picker.js";
import { ProgressIndicator } from "./progress-indicator.js";
import { TASK_FORMS } from "./task-forms.js";

const TEXT_FIELDS = Object.values(TASK_FORMS)
  .flatMap(({ fields }) => Object.entries(fields))
  .filter(([, field]) => field.type !== "file");

export class TaskView {
  #picker = new ModelPicker(0, () => this.#handleModelChange());
  #shownModel = null;
  #abortController = null;
  #fields = createElement("div.fields");
  #runButton = createLocalized("button.primary", "run");
  #stopButton = createLocalized("button", "stop", {}, { type: "button", hidden: true });
  #status = createElement("div");
  #result = createElement("div.result");
  #form = createElement("form", {}, this.#fields, this.#runButton, this.#stopButton);
  element = createElement(
    "section.chat-view.task-view",
    {},
    createElement("div.pickers", {}, this.#picker.element),
    this.#form,
    this.#status,
    this.#result,
  );

  constructor() {
    this.#stopButton.onclick = () => this.#abortController.abort();
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      if (!this.#runButton.hidden) this.#run();
    };
  }

  get state() {
    const values = Object.fromEntries(TEXT_FIELDS.map(([name, field]) => [name, field.value]));
    return { model: this.#picker.selectedName, values };
  }

  set state({ model, values = {} }) {
    this.#picker.selectModel(model);
    for (const [name, field] of TEXT_FIELDS) field.value = values[name] ?? "";
  }

  updateCatalog({ models }) {
    const taskModels = models.filter(({ task }) => task in TASK_FORMS);
    this.#picker.updateCatalog(taskModels);
    return taskModels.length > 0;
  }

  #handleModelChange() {
    const [model, shownModel] = [this.#picker.model, this.#shownModel];
    if (!model || (model.name === shownModel?.name && model.task === shownModel.task)) return;
    this.#shownModel = model;
    this.#abortController?.abort();
    this.#status.replaceChildren();
    this.#result.replaceChildren();
    const labels = Object.entries(TASK_FORMS[model.task].fields).map(([name, field]) => {
      field.required = true;
      return createElement("label", {}, createLocalized("span", `field_${name}`), field);
    });
    this.#fields.replaceChildren(...labels);
  }

  async #run() {
    const { name, task } = this.#shownModel;
    const { signal } = (this.#abortController = new AbortController());
    const indicator = new ProgressIndicator(() => getWaitReason(this.#picker.model));
    this.#status.replaceChildren(indicator.element);
    this.#setBusy(true);
    try {
      this.#result.replaceChildren(...(await TASK_FORMS[task].run(name, signal)));
    } catch (error) {
      if (!signal.aborted) this.#status.append(renderError(error));
    }
    indicator.remove();
    this.#setBusy(false);
  }

  #setBusy(isBusy) {
    this.#runButton.hidden = isBusy;
    this.#stopButton.hidden = !isBusy;
  }
}
