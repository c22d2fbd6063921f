// Renders LaTeX as MathML elements, which the browser lays out.

import { createElement } from "../dom.js";
import { temml, temmlFont } from "../vendor/libraries.js";

const MAX_SOURCE_LENGTH = 10_000;
const MAX_SIZE = [20, 200]; // of a space or a rule, in em and in pt
// A macro or a column count can expand a short source to millions of nodes, which freezes the tab.
const UNBOUNDED_COMMAND = /\\(?:[egx]?def|(?:future)?let|(?:new|renew|provide)command)(?![a-z])/i;
const UNBOUNDED_COLUMN_COUNT = /\\begin\{align(?:ed)?at\*?\}(?!\{\d\d?\})/;

document.fonts.add(new FontFace("Temml", temmlFont)); // primes and \mathscr

/** Render `source`, or show it as code if it is invalid or too large. */
export function renderMath(source, displayMode) {
  try {
    checkSourceSize(source);
    const tree = temml.__renderToMathMLTree(source, { displayMode, throwOnError: true, maxSize: MAX_SIZE });
    sanitizeNode(tree);
    // On a Chinese page, Chromium would select a text font, whose brackets do not stretch.
    return createElement(displayMode ? "div.math.display-math" : "span.math", { lang: "en" }, tree.toNode());
  } catch {
    return createElement(displayMode ? "p" : "span", {}, createElement("code", {}, source.trim()));
  }
}

function checkSourceSize(source) {
  if (source.length > MAX_SOURCE_LENGTH) throw new RangeError("source exceeds MAX_SOURCE_LENGTH");
  if (UNBOUNDED_COMMAND.test(source) || UNBOUNDED_COLUMN_COUNT.test(source.replace(/%.*|\s/g, "")))
    throw new RangeError("source defines a macro or has over 99 column pairs");
}

function sanitizeNode(node) {
  if (node.attributes) {
    // \label sets an id, which could collide with the page's own.
    const { id, style, ...attributes } = node.attributes;
    node.attributes = attributes;
    // The Content-Security-Policy blocks the style attribute, but not the property.
    if (style) node.style = { cssText: style, ...node.style };
  }
  node.children &&= node.children.filter((child) => !child.href); // \ref would change the page's route
  node.children?.forEach(sanitizeNode);
}
