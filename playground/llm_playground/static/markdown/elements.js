// Builds elements from markdown-it's tokens. HTML in the source stays text, and nothing is fetched.

import { createCopyButton } from "../clipboard.js";
import { createElement, createLink } from "../dom.js";
import { renderMath } from "./math.js";

const MAX_DEPTH = 100; // emphasis can nest without limit, and a very deep tree crashes the tab
const HEADING_TAGS = { h1: "h3", h2: "h4", h3: "h5", h4: "h6", h5: "h6" }; // below the page's own

export function renderTokens(tokens) {
  const ancestors = [document.createDocumentFragment()];
  for (const token of tokens) {
    const parent = ancestors.at(-1);
    if (token.nesting < 0) ancestors.pop();
    else if (!token.nesting) parent.append(renderLeaf(token));
    else if (ancestors.length > MAX_DEPTH) ancestors.push(parent);
    else {
      const element = createContainer(token);
      parent.append(token.tag === "table" ? createElement("div.table-container", {}, element) : element);
      ancestors.push(element);
    }
  }
  ancestors[0].normalize();
  return ancestors[0];
}

export function createCodeBlock(code, caption) {
  const pre = createElement("pre", { tabIndex: 0 }, createElement("code", {}, code));
  const copyButton = createCopyButton(() => pre.textContent);
  const header = createElement("header", {}, createElement("span", {}, caption), copyButton);
  return createElement("div.code", {}, header, pre);
}

function createContainer(token) {
  if (token.tag === "a") return createLink(token.attrGet("href"));
  const element = createElement(HEADING_TAGS[token.tag] ?? token.tag);
  if (token.attrGet("start") !== null) element.start = token.attrGet("start");
  if (token.attrGet("style")) element.className = token.attrGet("style").replace("text-align:", "");
  if (token.tag === "p") element.dir = "auto";
  return element;
}

function renderLeaf(token) {
  switch (token.type) {
    case "inline":
      return renderTokens(token.children);
    case "code_inline":
      return createElement("code", {}, token.content);
    case "code_block":
    case "fence":
      return createCodeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(" ")[0]);
    case "math_inline":
    case "math_block":
      return renderMath(token.content, token.block);
    case "image":
      return createLink(token.attrGet("src"), token.content || token.attrGet("src"));
    case "hardbreak":
    case "hr":
      return createElement(token.tag);
    default:
      return token.content;
  }
}
