// The chat view (one model) and the compare view (two models).

import { streamEvents } from "./api.js";
import { AssistantMessage } from "./assistant-message.js";
import { createElement, createLink } from "./dom.js";
import { createIconButton, createLocalized } from "./i18n.js";
import { openInspector } from "./inspector.js";
import { ModelPicker, getWaitReason } from "./model-picker.js";
import { Thread, createEmptyState } from "./thread.js";

export class ChatView {
  thread = new Thread(this);
  #pickers;
  #models = [];
  #modelDescription = createElement("p");
  #historyNote = createLocalized("p.help-text.history-note", "separateHistories", {}, { hidden: true });

  constructor(modelCount) {
    this.#pickers = Array.from(
      { length: modelCount },
      (_, index) => new ModelPicker(index, () => this.#handleModelChange()),
    );
    this.element = createElement(
      modelCount === 1 ? "section.chat-view" : "section.chat-view.side-by-side",
      {},
      createElement(
        "div.pickers",
        {},
        this.#pickers.map((picker) => picker.element),
      ),
      this.thread.element,
      modelCount === 1
        ? createEmptyState("chatTitle", this.#modelDescription)
        : createEmptyState("compareTitle", createLocalized("p", "compareIntro")),
      this.#historyNote,
    );
    this.thread.addEventListener("change", () => this.#updateHistoryNote());
  }

  get model() {
    return this.#pickers[0].model;
  }

  get columnModels() {
    return this.#pickers.map(({ model }) => model?.name);
  }

  get supportsImages() {
    return this.#pickers.every(({ model }) => model?.takes_images !== false);
  }

  get state() {
    return { turns: this.thread.turns, models: this.#pickers.map((picker) => picker.selectedName) };
  }

  set state({ turns = [], models = [] }) {
    models.forEach((name, column) => this.#pickers[column].selectModel(name));
    this.thread.replaceTurns(turns);
  }

  /** Update the model pickers, and return whether there are enough models for this view. */
  updateCatalog({ models }) {
    this.#models = models.filter(({ task }) => task === "generate");
    for (const picker of this.#pickers) picker.updateCatalog(this.#models);
    return this.#models.length >= this.#pickers.length;
  }

  send(message) {
    this.thread.send(message);
  }

  createMessage(reply, _column, getConversation) {
    const inspect = () =>
      openInspector({ model: reply.model, ...getConversation() }, this.#findModel(reply)?.shows_prompt);
    return new AssistantMessage(reply, reply.model, [createIconButton("code", "inspect", inspect)]);
  }

  streamReply({ model }, _column, conversation, signal) {
    return streamEvents("playground/chat", { model, ...conversation }, signal);
  }

  getAuthor(reply) {
    return reply.fallback ?? reply.model;
  }

  getWaitReason(reply) {
    return getWaitReason(this.#findModel(reply));
  }

  #findModel(reply) {
    return this.#models.find(({ name }) => name === reply.model);
  }

  #updateHistoryNote() {
    const hasTurnWithout = (name) =>
      this.thread.turns.some(({ replies }) => replies.every(({ model }) => model !== name));
    this.#historyNote.hidden = this.#pickers.length < 2 || !this.columnModels.some(hasTurnWithout);
  }

  #handleModelChange() {
    const { description = "", link: url } = this.model ?? {};
    this.#modelDescription.replaceChildren(
      description,
      " ",
      url ? createLink(url, createLocalized("span", "learnMore")) : "",
    );
    this.thread.dispatchEvent(new Event("change"));
  }
}
