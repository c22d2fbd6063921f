// A conversation in which each message goes to one model, or to two.

import { submitSuggestion } from "./composer.js";
import { buildConversation, formatTranscript, hasRegenerateFailed, selectFinalReply } from "./conversation.js";
import { createElement, createIcon } from "./dom.js";
import { announce, createLocalized, localizeElement, translate } from "./i18n.js";
import { readSettings } from "./settings.js";

/**
 * Dispatches "change" when streaming starts or ends, and when the turns are replaced.
 *
 * Its view supplies:
 * - `columnModels`: each column's model name, or undefined for a blind one;
 * - `createMessage(reply, column, getConversation)`: an AssistantMessage;
 * - `streamReply(reply, column, conversation, signal)`: the reply's events;
 * - `getAuthor(reply, column)`: a heading for the export;
 * - `getWaitReason(reply)`: see ProgressIndicator.
 */
export class Thread extends EventTarget {
  turns = [];
  #view;
  #abortController = null;
  #turnList = createElement("div.turns");
  #actions = createElement(
    "div.thread-actions",
    {},
    createActionButton("button.ghost.regenerate", "redo", "regenerate", () => this.regenerate()),
    createActionButton("button.ghost", "download", "exportChat", () => this.#downloadTranscript()),
  );
  element = createElement("div.thread", { hidden: true }, this.#turnList, this.#actions);

  constructor(view) {
    super();
    this.#view = view;
  }

  get isBusy() {
    return Boolean(this.#abortController);
  }

  send({ text, images }) {
    this.turns.push({ text, images, replies: [] });
    this.#turnList.append(renderUserMessage(text, images), createElement("div.assistant-messages"));
    this.regenerate();
  }

  async regenerate() {
    const settings = readSettings();
    if (!settings) return;
    const abortController = (this.#abortController = new AbortController());
    const [turn, row] = [this.turns.at(-1), this.#turnList.lastElementChild];
    turn.replies = this.#view.columnModels.map((model, column) => {
      return { model, settings, text: "", reasoning: "", previous: turn.replies[column] };
    });
    const messages = turn.replies.map((_, column) => this.#createMessage(turn, column));
    row.replaceChildren(...messages.map((message) => message.element));
    this.#notifyChange();
    await this.#streamReplies(turn, messages, abortController.signal);
    if (this.#abortController !== abortController) return; // the turns were replaced while streaming
    this.#abortController = null;
    this.#notifyChange();
    announce("responseComplete");
  }

  stop() {
    this.#abortController?.abort();
  }

  /** Show `turns` instead of the current ones. A reply that was still streaming has broken off. */
  replaceTurns(turns) {
    this.stop();
    this.#abortController = null;
    this.turns = turns;
    this.#turnList.replaceChildren();
    for (const turn of turns) {
      turn.replies = turn.replies.map((reply) =>
        selectFinalReply(reply.end || reply.isStopped ? reply : { error: { code: "broken" }, ...reply }),
      );
      const elements = turn.replies.map((_, column) => this.#renderFinalReply(turn, column));
      const row = createElement("div.assistant-messages", {}, elements);
      this.#turnList.append(renderUserMessage(turn.text, turn.images), row);
    }
    this.#notifyChange();
  }

  async #streamReplies(turn, messages, signal) {
    const conversations = messages.map((_, column) => buildConversation(this.turns, column));
    const streamReply = async (column, startPromise) => {
      const [view, reply] = [this.#view, turn.replies[column]];
      const getEvents = () => view.streamReply(reply, column, conversations[column], signal);
      let isQueued = Boolean(startPromise);
      const events = streamAfter(startPromise?.then(() => (isQueued = false)), getEvents);
      const getWaitReason = () => (isQueued ? "waitingForOtherReply" : view.getWaitReason(reply));
      await messages[column].consumeEvents(events, signal, getWaitReason);
    };
    const firstAttempts = messages.map((_, column) => streamReply(column));
    const completeReply = async (message, column) => {
      const reply = turn.replies[column];
      await firstAttempts[column];
      if (reply.error?.status === 429 && messages.length > 1) {
        delete reply.error; // the other column may hold the key's only concurrent request
        await streamReply(column, Promise.all(firstAttempts));
      }
      if (!this.turns.includes(turn)) return;
      turn.replies[column] = selectFinalReply(reply);
      if (hasRegenerateFailed(reply)) message.element.replaceWith(this.#renderFinalReply(turn, column));
      else message.finish();
    };
    await Promise.all(messages.map(completeReply));
  }

  #createMessage(turn, column) {
    const getConversation = () => buildConversation(this.turns.slice(0, this.turns.indexOf(turn) + 1), column);
    return this.#view.createMessage(turn.replies[column], column, getConversation);
  }

  #renderFinalReply(turn, column) {
    const message = this.#createMessage(turn, column);
    message.finish();
    return message.element;
  }

  #downloadTranscript() {
    const transcript = formatTranscript(this.turns, {
      system: translate("system"),
      user: translate("you"),
      getAuthor: (reply, column) => this.#view.getAuthor(reply, column),
    });
    const href = URL.createObjectURL(new Blob([transcript], { type: "text/markdown;charset=utf-8" }));
    createElement("a", { href, download: "chat.md" }).click();
    URL.revokeObjectURL(href);
  }

  #notifyChange() {
    this.element.hidden = !this.turns.length;
    this.#actions.hidden = this.isBusy;
    this.dispatchEvent(new Event("change"));
  }
}

async function* streamAfter(promise, getEvents) {
  await promise;
  yield* getEvents();
}

function createActionButton(selector, iconName, label, onclick) {
  return createElement(selector, { onclick }, createIcon(iconName), createLocalized("span", label));
}

function renderUserMessage(text, images) {
  const imageElements = images.map((src) => localizeElement(createElement("img", { src, "data-label": "image" })));
  return createElement(
    "div.user-message",
    {},
    images.length && createElement("div", {}, imageElements),
    text && createElement("p", { dir: "auto" }, text),
  );
}

const SUGGESTION_KEYS = ["suggestionExplain", "suggestionCode", "suggestionWrite"];

/** Create the heading and suggested prompts that are shown while a thread is empty. */
export function createEmptyState(title, introduction) {
  const onclick = ({ target }) => submitSuggestion(target.textContent);
  const suggestions = createElement(
    "div.suggestions",
    {},
    SUGGESTION_KEYS.map((key) => createLocalized("button", key, {}, { onclick })),
  );
  return createElement("div.empty-state", {}, createLocalized("h2", title), introduction, suggestions);
}
