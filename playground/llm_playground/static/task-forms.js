// The forms of models that do not chat. Each has its `fields`, and a `run` that renders a result.

import { fetchJson } from "./api.js";
import { createElement } from "./dom.js";
import { createLocalized, translate } from "./i18n.js";
import { createCodeBlock } from "./markdown/elements.js";

export const TASK_FORMS = {
  embed: {
    fields: { texts: createElement("textarea", { rows: 5, dir: "auto" }) },
    async run(model, signal) {
      const input = splitLines(this.fields.texts.value);
      const { data } = await fetchJson("v1/embeddings", { model, input }, signal);
      const vectors = data.map(({ embedding }) => embedding);
      const rows = vectors.map((vector, index) => [input[index], computeCosine(vectors[0], vector)]);
      const json = `[\n${vectors.map((vector) => `  ${JSON.stringify(vector)}`).join(",\n")}\n]`;
      const caption = translate("dimensions", { count: vectors[0].length });
      return [renderScores("similarity", rows), createCodeBlock(json, caption)];
    },
  },
  rerank: {
    fields: {
      query: createElement("input", { dir: "auto" }),
      documents: createElement("textarea", { rows: 5, dir: "auto" }),
    },
    async run(model, signal) {
      const [query, documents] = [this.fields.query.value, splitLines(this.fields.documents.value)];
      const { results } = await fetchJson("v1/rerank", { model, query, documents }, signal);
      const rows = results.map(({ index, relevance_score: score }) => [documents[index], score]);
      return [renderScores("relevance", rows)];
    },
  },
  transcribe: {
    fields: { audio: createElement("input", { type: "file", accept: "audio/*,video/*" }) },
    async run(model, signal) {
      const [file] = this.fields.audio.files;
      const { text } = await fetchJson("v1/audio/transcriptions", { model, file }, signal);
      const transcript = createCodeBlock(text.trim() || translate("noSpeech"), file.name);
      transcript.classList.add("transcript");
      return [transcript];
    },
  },
};

const splitLines = (text) => text.split("\n").filter((line) => line.trim());

function computeCosine(first, second) {
  const dotProduct = first.reduce((sum, value, index) => sum + value * second[index], 0);
  return dotProduct / (Math.hypot(...first) * Math.hypot(...second));
}

function renderScores(scoreLabel, rows) {
  const createRow = (...cells) => createElement("tr", {}, cells);
  return createElement(
    "table.scores",
    {},
    createRow(createLocalized("th", "text"), createLocalized("th", scoreLabel)),
    rows.map(([text, score]) =>
      createRow(createElement("td", { dir: "auto" }, text), createElement("td", {}, score.toFixed(3))),
    ),
  );
}
