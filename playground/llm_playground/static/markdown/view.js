// Incremental Markdown renderer. Only the last blocks are re-parsed on each update.

import { createElement } from "../dom.js";
import { renderTokens } from "./elements.js";
import { parseMarkdown } from "./parser.js";

// The last line is incomplete, and may still become part of the previous block.
const PENDING_BLOCK_COUNT = 2;
const MIN_RENDER_DELAY_MILLISECONDS = 30;
const CHARACTERS_PER_MILLISECOND = 100; // throttles rendering in proportion to the pending text

export class MarkdownView {
  element = createElement("div.markdown");
  #text = "";
  #pendingText = "";
  #firstPendingNode = null;
  #timer = null;

  appendText(text) {
    const normalizedText = text.replaceAll("\r", "");
    this.#text += normalizedText;
    this.#pendingText += normalizedText;
    const delay = MIN_RENDER_DELAY_MILLISECONDS + this.#pendingText.length / CHARACTERS_PER_MILLISECOND;
    this.#timer ??= setTimeout(() => this.render(), delay);
  }

  render() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const tokens = parseMarkdown(this.#pendingText);
    const nodes = patchChildren(this.element, this.#firstPendingNode, renderTokens(tokens));
    const blocks = tokens.filter(({ level, nesting }) => !level && nesting >= 0);
    const startLine = blocks.at(-PENDING_BLOCK_COUNT)?.map[0] ?? 0;
    this.#firstPendingNode = nodes.at(-PENDING_BLOCK_COUNT) ?? nodes[0];
    this.#pendingText = this.#pendingText.split("\n").slice(startLine).join("\n");
  }

  /** Render the whole text, since a formula's closing delimiter can join blocks that were final. */
  finish() {
    this.#pendingText = this.#text;
    this.#firstPendingNode = this.element.firstChild;
    this.render();
  }
}

/**
 * Update the children of `parent` from `firstNode` on to equal those of `source`, and return them.
 * Nodes are reused, so that scroll positions, selections and clicks in progress survive.
 */
function patchChildren(parent, firstNode, source) {
  const oldNodes = [];
  for (let node = firstNode; node; node = node.nextSibling) oldNodes.push(node);
  const nodes = [...source.childNodes].map((newNode, index) =>
    oldNodes[index] ? patchNode(oldNodes[index], newNode) : parent.appendChild(newNode),
  );
  for (const node of oldNodes.slice(nodes.length)) node.remove();
  return nodes;
}

function patchNode(node, newNode) {
  if (getSignature(node) !== getSignature(newNode)) {
    node.replaceWith(newNode);
    return newNode;
  }
  if (node instanceof Text) {
    if (newNode.data.startsWith(node.data)) node.appendData(newNode.data.slice(node.length));
    else node.data = newNode.data;
  } else if (node.localName !== "button") {
    patchChildren(node, node.firstChild, newNode); // a copy button updates its own icon
  }
  return node;
}

const getSignature = ({ nodeName, attributes = [] }) =>
  JSON.stringify([nodeName, Array.from(attributes, ({ name, value }) => [name, value])]);
