// Element and icon factories. Strings become text nodes, never HTML.

export const getElement = (id) => document.getElementById(id);

/** Create an element from a selector such as "p.error". Hyphenated properties are set as attributes. */
export function createElement(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

/** Create an http(s) or mailto link. Other schemes, such as `javascript:`, render as text. */
export function createLink(url, ...children) {
  if (!/^(https?:\/\/|mailto:)/i.test(url)) return createElement("span", {}, ...children);
  const properties = { href: url, title: url, target: "_blank", rel: "noopener noreferrer" };
  return createElement("a", properties, ...children);
}

// Line icons, each one path on a 24 by 24 grid.

const ICON_PATHS = {
  check: "M5 12.5l4.5 4.5L19 7.5",
  code: "M8.5 7.5L4 12l4.5 4.5M15.5 7.5L20 12l-4.5 4.5",
  compose:
    "M11 5H7a2 2 0 0 0-2 2v10a2 2 0 0 0 2 2h10a2 2 0 0 0 2-2v-4M10.5 13.5l.7-3.2L17.5 4L20 6.5l-6.3 6.3z",
  copy: "M10.5 9h8a1.5 1.5 0 0 1 1.5 1.5v8a1.5 1.5 0 0 1-1.5 1.5h-8A1.5 1.5 0 0 1 9 18.5v-8A1.5 1.5 0 0 1 10.5 9zM5.5 15H4V6a2 2 0 0 1 2-2h9v1.5",
  cross: "M6.5 6.5l11 11M17.5 6.5l-11 11",
  down: "M7 10l5 5l5-5",
  download: "M12 4.5v10M7.5 10.5L12 15l4.5-4.5M5 19h14",
  image: "M6 5h12a2 2 0 0 1 2 2v10a2 2 0 0 1-2 2H6a2 2 0 0 1-2-2V7a2 2 0 0 1 2-2zM4 16l5-5l8 8M15.5 9.5h.01",
  key: "M11 12a3.5 3.5 0 1 0 0 .01M11 12h9.5v3.5M16.5 12v2.5",
  moon: "M19.5 14A7.8 7.8 0 1 1 10 4.5a6.8 6.8 0 0 0 9.5 9.5z",
  redo: "M19 12a7 7 0 1 1-2.2-5.1L19 9M19 4.5V9h-4.5",
  sliders: "M4 8h9M17 8h3M4 16h3M11 16h9M17 8a2 2 0 1 0 0 .01M11 16a2 2 0 1 0 0 .01",
  stop: "M8 8h8v8H8zM10 10h4v4h-4zM12 11v2",
  up: "M12 18.5v-13M6.5 11L12 5.5l5.5 5.5",
};
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** Create the SVG icon called `name`. */
export function createIcon(name) {
  const svg = document.createElementNS(SVG_NAMESPACE, "svg");
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  svg.appendChild(document.createElementNS(SVG_NAMESPACE, "path")).setAttribute("d", ICON_PATHS[name]);
  return svg;
}
