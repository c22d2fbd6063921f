// markdown-it, configured for what models write. It produces tokens only, never HTML.

import { MarkdownIt, cjkFriendly, tex } from "../vendor/libraries.js";

const CODE_SPAN = /(?<!`)(`{1,3})(?!`).{1,500}?(?<!`)\1(?!`)/;
const MATH_SPAN = /(?<![\w$])\$(?!\s)[^$\n]{1,500}(?<![\s(（])\$(?!\d)|\\\(.{1,500}?\\\)/;
const VERBATIM_SPANS = new RegExp(`${CODE_SPAN.source}|${MATH_SPAN.source}`, "g");
const MASKED_PIPE = "\ufdd0"; // a Unicode noncharacter
// A bracket with neither a space nor an operator after it, as in \[1\], is only escaped.
const DISPLAY_MATH_SPAN = /\$\$([^$]{1,1000})\$\$|\\\[(?=\s|[^\]]{0,100}(?:[=^_]|\\\w))([^]{1,1000}?)\\\]/y;
// The next dollar sign follows a parenthesis, so it is a unit, as in "Price ($) and tax ($)".
const CURRENCY_SIGN = /\${1,4}(?=[^$]{0,1000}[(（]\$)/y;
const UNCLOSED_MATH_PARENTHESIS = /\\\((?![^]{0,1000}?\\\))/y;
const LEFT_OPERAND = /[\p{sc=Latin}\p{sc=Greek}\p{N}%)\]]/u;
const RIGHT_OPERAND = /[\p{sc=Latin}\p{sc=Greek}\p{N}([]/u;
const ORIGIN_BEFORE_CJK = /^\w+:\/\/(?:[\w-]+[.:])+\w+(?=[\p{sc=Han}\p{sc=Hira}\p{sc=Kana}\p{sc=Hang}])/u;
const MAX_BLOCK_DEPTH = 24;

/** Stop a pipe in inline code or math from ending a table cell, which GitHub's syntax requires. */
function maskPipesInSpans(markdown) {
  markdown.core.ruler.before("block", "mask_pipes", (state) => {
    state.src = state.src.replace(VERBATIM_SPANS, (span, backticks) =>
      span.replace(backticks ? /(?<!\\)\|/g : /\|/g, MASKED_PIPE),
    );
  });
  markdown.core.ruler.after("block", "unmask_pipes", ({ tokens }) => {
    for (const token of tokens) token.content = token.content.replaceAll(MASKED_PIPE, "|");
  });
}

/** Treat asterisks between two operands, as in 2*3*4 or x**2, as operators instead of emphasis. */
function keepArithmeticAsterisks(markdown) {
  markdown.inline.State = class extends markdown.inline.State {
    scanDelims(start, canSplitWord) {
      const run = super.scanDelims(start, canSplitWord);
      const [before = "", after = ""] = [this.src[start - 1], this.src[start + run.length]];
      if (this.src[start] !== "*" || !LEFT_OPERAND.test(before) || !RIGHT_OPERAND.test(after)) return run;
      return { ...run, can_open: false, can_close: run.can_close && run.length > 1 }; // as in **H**ello
    }
  };
}

/** Accept display math inside a paragraph. The TeX plugin accepts it only on lines of its own. */
function allowInlineDisplayMath(markdown) {
  markdown.inline.ruler.before("escape", "math_inline_display", (state, isSilent) => {
    DISPLAY_MATH_SPAN.lastIndex = state.pos;
    const match = DISPLAY_MATH_SPAN.exec(state.src);
    if (!match || DISPLAY_MATH_SPAN.lastIndex > state.posMax) return false;
    if (!isSilent) state.push("math_inline", "math", 0).content = match[1] ?? match[2];
    state.pos += match[0].length;
    return true;
  });
}

/** Skip delimiters that open no formula. The TeX plugin would search the whole paragraph for each. */
function skipLiteralDelimiters(markdown) {
  markdown.inline.ruler.after("text", "literal_delimiter", (state, isSilent) => {
    const pattern = state.src[state.pos] === "$" ? CURRENCY_SIGN : UNCLOSED_MATH_PARENTHESIS;
    pattern.lastIndex = state.pos;
    const [delimiter] = pattern.exec(state.src) ?? [];
    if (!delimiter) return false;
    if (!isSilent) state.pending += delimiter.replace("\\", "");
    state.pos += delimiter.length;
    return true;
  });
}

/** End a bare link where CJK text follows its host with no space, or it would name another host. */
function endHostsAtCjkText({ linkify }) {
  const matchAtStart = linkify.matchAtStart.bind(linkify);
  linkify.matchAtStart = (text) => matchAtStart(ORIGIN_BEFORE_CJK.exec(text)?.[0] ?? text);
}

/** Parse deeper blocks as paragraphs. At its own nesting limit, markdown-it drops the text. */
function limitBlockDepth(markdown) {
  const parseParagraph = markdown.block.ruler.getRules("").at(-1);
  const rule = (state, ...lines) => state.level >= MAX_BLOCK_DEPTH && parseParagraph(state, ...lines);
  markdown.block.ruler.before("table", "deep_paragraph", rule);
}

const parser = new MarkdownIt({ linkify: true })
  // Without these rules, "[1]: https://…" stays visible and a paragraph keeps its indentation.
  .disable(["reference", "newline"])
  .use(cjkFriendly)
  .use(tex, { delimiters: "all", render: String })
  .use(allowInlineDisplayMath)
  .use(skipLiteralDelimiters)
  .use(endHostsAtCjkText)
  .use(limitBlockDepth)
  .use(maskPipesInSpans)
  .use(keepArithmeticAsterisks);

export const parseMarkdown = (text) => parser.parse(text, {});
