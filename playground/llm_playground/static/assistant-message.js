// Shows a reply, with its reasoning, status and metrics, and records a stream's events in it.

import { createCopyButton } from "./clipboard.js";
import { isRejected } from "./conversation.js";
import { createElement } from "./dom.js";
import { renderError } from "./errors.js";
import { createLocalized } from "./i18n.js";
import { MarkdownView } from "./markdown/view.js";
import { ProgressIndicator } from "./progress-indicator.js";
import { extractReasoning } from "./reasoning.js";

export class AssistantMessage {
  #reply;
  #contentView = new MarkdownView();
  #reasoningView = new MarkdownView();
  #reasoning = createElement(
    "details.reasoning",
    { hidden: true },
    createLocalized("summary", "reasoning"),
    this.#reasoningView.element,
  );
  #body = createElement("div.body", {}, this.#reasoning, this.#contentView.element);
  #statusLabels = createElement("span.status-labels");
  #metrics = createElement("span.metrics");

  constructor(reply, heading, actions = []) {
    this.#reply = reply;
    const copyButton = createCopyButton(() => reply.text);
    const buttons = createElement("span.actions", {}, copyButton, actions);
    this.element = createElement(
      "article.assistant-message",
      { "aria-busy": true },
      createElement("header", {}, heading),
      this.#body,
      createElement("footer", {}, buttons, this.#statusLabels, this.#metrics),
    );
    this.#appendOutput(reply);
  }

  /** Record and show `events` until they end. `getWaitReason` is as in ProgressIndicator. */
  async consumeEvents(events, signal, getWaitReason) {
    const reply = this.#reply;
    const indicator = new ProgressIndicator(getWaitReason);
    this.#body.append(indicator.element);
    try {
      for await (const event of extractReasoning(reportProgress(events, indicator))) {
        if (event.type === "fallback") reply.fallback = event.model;
        if (event.type === "end") reply.end = event;
        this.#appendOutput(event);
        reply.text += event.text ?? "";
        reply.reasoning += event.reasoning ?? "";
      }
    } catch ({ code, status, message }) {
      if (signal.aborted) reply.isStopped = true;
      else reply.error = { code, status, message };
    }
    indicator.remove();
    if (reply.error?.code === "moderation_flagged") {
      reply.text = reply.reasoning = "";
      this.#body.replaceChildren();
    }
  }

  /** Show the reply's final state. */
  finish() {
    const { text, fallback, end, isStopped, error, regenerateError } = this.#reply;
    this.#reasoningView.finish();
    this.#contentView.finish();
    if (error) this.#body.append(renderError(error));
    if (regenerateError) this.#body.append(renderError(regenerateError));
    const labels = {
      fallback,
      stopped: isStopped,
      tokenLimitReached: end?.is_cut_short,
      emptyResponse: end && !text.trim(),
      messageLeftOut: isRejected(this.#reply),
      previousReplyKept: regenerateError,
    };
    for (const [translationKey, isShown] of Object.entries(labels))
      if (isShown) this.#statusLabels.append(createLocalized("span", translationKey, { model: fallback }));
    if (end) this.#renderMetrics(end);
    this.element.setAttribute("aria-busy", false);
  }

  #appendOutput({ text, reasoning }) {
    if (reasoning) {
      if (this.#reasoning.hidden) Object.assign(this.#reasoning, { hidden: false, open: true });
      this.#reasoningView.appendText(reasoning);
    }
    if (text) {
      if (!this.#contentView.element.hasChildNodes()) this.#reasoning.open = false;
      this.#contentView.appendText(text);
    }
  }

  #renderMetrics({ first_token_seconds: seconds, tokens_per_second: rate, tokens }) {
    if (seconds)
      this.#metrics.append(createLocalized("span", "timeToFirstToken", { seconds: seconds.toFixed(2) }));
    if (rate) this.#metrics.append(createLocalized("span", "tokensPerSecond", { rate: rate.toFixed(1) }));
    if (tokens) this.#metrics.append(createLocalized("span", "tokens", { count: tokens }));
  }
}

async function* reportProgress(events, indicator) {
  for await (const event of events) {
    if (event.type === "words") indicator.recordOutput();
    yield event;
  }
}
