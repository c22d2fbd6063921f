// The blind arena. Model names arrive only in the response to the vote.

import { fetchJson, streamEvents } from "./api.js";
import { AssistantMessage } from "./assistant-message.js";
import { hasOutput } from "./conversation.js";
import { createElement } from "./dom.js";
import { renderError } from "./errors.js";
import { announce, createLocalized, translate } from "./i18n.js";
import { Thread, createEmptyState } from "./thread.js";

const SIDES = ["a", "b"];
const WINNERS = [...SIDES, "tie", "both_bad"];

export class ArenaView {
  columnModels = SIDES.map(() => undefined);
  thread = new Thread(this);
  #voteBar = createElement("div.vote-bar");
  element = createElement(
    "section.chat-view.side-by-side.blind",
    {},
    this.thread.element,
    createEmptyState("arenaTitle", createLocalized("p", "arenaIntro")),
    this.#voteBar,
  );
  #arenas = [];
  #round = null; // {arena, comparison, result}
  #comparisonRequest = null; // shared by both sides
  #startNewRound;

  constructor(startNewRound) {
    this.#startNewRound = startNewRound;
    this.thread.addEventListener("change", () => this.#renderVoteBar());
  }

  get supportsImages() {
    return this.#isRoundActive ? this.#round.arena === "vision" : this.#arenas.includes("vision");
  }

  get #isRoundActive() {
    return Boolean(this.#round) && !this.#round.result;
  }

  get state() {
    return { turns: this.thread.turns, round: this.#round };
  }

  set state({ turns = [], round = null }) {
    this.#round = round;
    this.#comparisonRequest = null;
    this.thread.replaceTurns(turns);
  }

  updateCatalog({ arenas }) {
    this.#arenas = arenas;
    return arenas.length > 0;
  }

  send(message) {
    if (!this.#isRoundActive)
      this.state = { round: { arena: message.images.length ? "vision" : this.#arenas[0] } };
    this.thread.send(message);
  }

  createMessage(reply, column) {
    const [side, result] = [SIDES[column], this.#round.result];
    const message = new AssistantMessage(reply, [
      createLocalized("span", "side", { side: side.toUpperCase() }),
      result && createElement("strong", {}, result[side]),
    ]);
    message.element.classList.toggle("winner", result?.winner === side);
    return message;
  }

  async *streamReply(_reply, column, conversation, signal) {
    const round = this.#round;
    round.comparison ??= await this.#requestComparison(round.arena);
    const body = { comparison: round.comparison, side: SIDES[column], conversation };
    yield* streamEvents("playground/arena/chat", body, signal);
  }

  getAuthor(_reply, column) {
    const side = SIDES[column];
    return this.#round.result?.[side] ?? translate("side", { side: side.toUpperCase() });
  }

  getWaitReason() {
    return null; // a cold start would identify the model
  }

  async #requestComparison(arena) {
    this.#comparisonRequest ??= fetchJson("playground/arena/comparisons", { arena });
    try {
      return (await this.#comparisonRequest).comparison;
    } finally {
      this.#comparisonRequest = null;
    }
  }

  #renderVoteBar() {
    const { turns, isBusy } = this.thread;
    const result = this.#round?.result;
    this.element.classList.toggle("blind", !result);
    this.element.classList.toggle("voted", Boolean(result));
    this.#voteBar.replaceChildren();
    if (!turns.length || isBusy) return;
    const hasAnswered = (_, column) => turns.some(({ replies }) => hasOutput(replies[column]));
    const createVoteButton = (winner) =>
      createLocalized("button", `vote_${winner}`, {}, { onclick: () => this.#vote(winner) });
    const canVote = !result && SIDES.every(hasAnswered);
    if (canVote) this.#voteBar.append(...WINNERS.map(createVoteButton));
    if (result) {
      const vote = createLocalized("strong", `voted_${result.winner}`);
      this.#voteBar.append(createElement("p", {}, vote, " ", createLocalized("span", "voteResult", result)));
    }
    if (!canVote || turns.at(-1).replies.some((reply) => reply.error))
      this.#voteBar.append(createLocalized("button.primary", "newRound", {}, { onclick: this.#startNewRound }));
  }

  async #vote(winner) {
    const round = this.#round;
    this.#voteBar.replaceChildren();
    try {
      const vote = await fetchJson("playground/arena/votes", { comparison: round.comparison, winner });
      round.result = { a: vote.model_a, b: vote.model_b, winner: vote.winner };
    } catch (error) {
      this.#renderVoteBar();
      this.#voteBar.append(renderError(error));
      return;
    }
    if (round !== this.#round) return;
    this.thread.replaceTurns(this.thread.turns); // renders them with the models' names
    announce("voteResult", round.result);
  }
}
