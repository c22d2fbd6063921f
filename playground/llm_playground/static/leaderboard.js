// The arena's leaderboard view.

import { fetchJson } from "./api.js";
import { createElement } from "./dom.js";
import { renderError } from "./errors.js";
import { createLocalized } from "./i18n.js";

const COUNT_COLUMNS = ["wins", "ties", "losses"];

export class Leaderboard {
  #rankings = createElement("div");
  element = createElement(
    "section.leaderboard",
    {},
    createLocalized("h2", "leaderboard"),
    createLocalized("p.help-text", "leaderboardIntro"),
    this.#rankings,
  );

  updateCatalog({ arenas }) {
    return arenas.length > 0;
  }

  async activate() {
    try {
      const rankings = Object.entries(await fetchJson("playground/arena/leaderboard"));
      const tables = rankings
        .filter(([, entries]) => entries.length)
        .map((ranking) => renderTable(...ranking));
      this.#rankings.replaceChildren(...(tables.length ? tables : [createLocalized("p.empty", "noVotes")]));
    } catch (error) {
      this.#rankings.replaceChildren(renderError(error));
    }
  }
}

function renderTable(arena, entries) {
  const headerCells = [
    createElement("th", {}, "#"),
    ...["model", "rating", ...COUNT_COLUMNS].map((name) => createLocalized("th", name)),
  ];
  const getOddsAgainstLeader = (rating) => 10 ** ((rating - entries[0].rating) / 400);
  const rows = entries.map((entry, index) => {
    const bar = createElement("span.rating-bar");
    bar.style.width = `${100 * getOddsAgainstLeader(entry.rating)}%`;
    return createElement(
      "tr",
      {},
      createElement("td", {}, `${index + 1}`),
      createElement("th", { scope: "row" }, entry.model, bar),
      createElement(
        "td",
        {},
        createElement("strong", {}, `${entry.rating}`),
        createElement("small", {}, ` ±${entry.margin}`),
      ),
      COUNT_COLUMNS.map((column) => createElement("td", {}, entry[column].toLocaleString())),
    );
  });
  const head = createElement("thead", {}, createElement("tr", {}, headerCells));
  return createElement(
    "table",
    {},
    createLocalized("caption", `arena_${arena}`),
    head,
    createElement("tbody", {}, rows),
  );
}
