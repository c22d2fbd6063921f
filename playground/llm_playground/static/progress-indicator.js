// Says what a request is waiting for, and reports a stream that has stalled.

import { createElement } from "./dom.js";
import { createLocalized } from "./i18n.js";

const UPDATE_INTERVAL_MILLISECONDS = 1000;
const STALL_SECONDS = 15;

export class ProgressIndicator {
  element = createElement("p.loading-indicator");
  #getWaitReason;
  #hasOutput = false;
  #lastActivityAt = performance.now();
  #timer = setInterval(() => this.#update(), UPDATE_INTERVAL_MILLISECONDS);

  /** `getWaitReason` returns the translation key of a known cause of delay, if there is one. */
  constructor(getWaitReason) {
    this.#getWaitReason = getWaitReason;
    this.#update();
  }

  recordOutput() {
    this.#hasOutput = this.element.hidden = true;
    this.#lastActivityAt = performance.now();
  }

  remove() {
    clearInterval(this.#timer);
    this.element.remove();
  }

  #update() {
    const reason = !this.#hasOutput && this.#getWaitReason();
    if (reason) this.#lastActivityAt = performance.now();
    const seconds = Math.floor((performance.now() - this.#lastActivityAt) / 1000);
    const isStalled = seconds >= STALL_SECONDS;
    this.element.hidden = this.#hasOutput && !isStalled;
    const translationKey = reason || (isStalled ? "stalled" : "waitingForModel");
    this.element.replaceChildren(createLocalized("span", translationKey, { seconds }));
  }
}
