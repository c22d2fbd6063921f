// A dialog that shows a request as the rendered prompt and as code snippets.

import { SERVER_SCOPE, getApiKey } from "./api-keys.js";
import { fetchJson } from "./api.js";
import { openDialog } from "./dialog.js";
import { createElement } from "./dom.js";
import { renderError } from "./errors.js";
import { createLocalized, translate } from "./i18n.js";
import { createCodeBlock } from "./markdown/elements.js";
import { buildCurlSnippet, buildPythonSnippet } from "./snippets.js";

export function openInspector(request, showsPrompt) {
  const { model, messages } = request;
  const keyCount = [SERVER_SCOPE, model].filter(getApiKey).length;
  const snippetArguments = [new URL("v1", location.href).href, request, keyCount];
  const renderers = {
    async prompt() {
      const { prompt, count } = await fetchJson("tokenize", { model, messages });
      return createCodeBlock(prompt, translate("tokens", { count }));
    },
    curl: async () => createCodeBlock(buildCurlSnippet(...snippetArguments), "sh"),
    python: async () => createCodeBlock(buildPythonSnippet(...snippetArguments), "python"),
  };
  const tabPanel = createElement("div.inspector-panel");
  const names = Object.keys(renderers).filter((name) => showsPrompt || name !== "prompt");
  const tabs = names.map((name, index) =>
    createLocalized("button", name, {}, { onclick: () => selectTab(index), autofocus: !index }),
  );

  async function selectTab(selectedIndex) {
    tabs.forEach((tab, index) => tab.setAttribute("aria-pressed", index === selectedIndex));
    const placeholder = createLocalized("p.help-text", "loading");
    tabPanel.replaceChildren(placeholder);
    placeholder.replaceWith(await renderers[names[selectedIndex]]().catch(renderError));
  }

  openDialog("inspect", createElement("div.segmented-control", {}, tabs), tabPanel);
  selectTab(0);
}
