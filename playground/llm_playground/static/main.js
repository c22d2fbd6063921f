// Entry point and hash router. The server's model catalog determines which views are available.

import "./double-click.js";
import { MODELS_PATH, fetchJson, pollJson } from "./api.js";
import { ArenaView } from "./arena.js";
import { setAutoScroll } from "./auto-scroll.js";
import { ChatView } from "./chat.js";
import { bindComposer, focusComposer } from "./composer.js";
import { createElement, createIcon, getElement } from "./dom.js";
import { renderError } from "./errors.js";
import { createLocalized, localizePage, toggleLanguage } from "./i18n.js";
import { Leaderboard } from "./leaderboard.js";
import { showModelDefaults } from "./settings.js";
import { registerTabState, saveTabState } from "./tab-state.js";
import { TaskView } from "./task-view.js";
import { toggleTheme } from "./theme.js";
import { showToast } from "./toast.js";

const RETRY_MILLISECONDS = 3000;
const REFRESH_MILLISECONDS = 5000;

const chatViews = {
  "#chat": new ChatView(1),
  "#compare": new ChatView(2),
  "#arena": new ArenaView(startNewChat),
};
const views = { ...chatViews, "#leaderboard": new Leaderboard(), "#tools": new TaskView() };
const tabs = [...getElement("tabs").children];
const notice = createElement("div.empty-state");
let catalog = null;
let activeView = null;

async function loadCatalog() {
  try {
    applyCatalog(await fetchJson(MODELS_PATH));
    setTimeout(refreshCatalog, REFRESH_MILLISECONDS);
  } catch (error) {
    const isTransient = error.status === 0 || error.status >= 500;
    const retryButton = createLocalized("button.primary", "retry", {}, { onclick: loadCatalog });
    const wasOpen = Boolean(notice.querySelector("details[open]"));
    notice.replaceChildren(
      isTransient ? createLocalized("h2", "loading") : "",
      renderError(error),
      isTransient ? "" : retryButton,
    );
    notice.querySelector("details")?.toggleAttribute("open", wasOpen);
    if (isTransient) setTimeout(loadCatalog, RETRY_MILLISECONDS);
  }
}

/** Keep the models' states current. After a failed request, the previous catalog stays. */
async function refreshCatalog() {
  const newCatalog = !document.hidden && (await pollJson(MODELS_PATH));
  setTimeout(refreshCatalog, REFRESH_MILLISECONDS);
  if (newCatalog && JSON.stringify(newCatalog) !== JSON.stringify(catalog)) applyCatalog(newCatalog);
}

function applyCatalog(newCatalog) {
  catalog = newCatalog;
  for (const tab of tabs) tab.hidden = !views[tab.hash].updateCatalog(catalog);
  getElement("tabs").hidden = tabs.filter((tab) => !tab.hidden).length < 2;
  notice.replaceChildren(createLocalized("h2", "noModels"));
  navigate();
}

function navigate() {
  if (!catalog) return;
  const visibleTabs = tabs.filter((tab) => !tab.hidden);
  const selectedTab = visibleTabs.find((tab) => tab.hash === location.hash) ?? visibleTabs[0];
  const view = views[selectedTab?.hash] ?? null;
  if (view === activeView) return;
  activeView = view;
  for (const tab of tabs) tab.setAttribute("aria-current", tab === selectedTab && "page");
  for (const otherView of Object.values(views)) otherView.element.hidden = otherView !== view;
  notice.hidden = Boolean(view);
  view?.activate?.();
  updateControls();
  setAutoScroll(Boolean(view?.thread?.turns.length));
}

function updateControls() {
  const chatView = activeView?.thread ? activeView : null;
  bindComposer(chatView);
  showModelDefaults(chatView?.model);
  document.body.classList.toggle("read-only", !chatView);
}

function startNewChat() {
  const view = activeView;
  const state = structuredClone(view.state);
  view.state = {};
  if (state.turns.length) showToast("chatCleared", () => (view.state = state));
  focusComposer();
}

function subscribeToThread(chatView) {
  let wasBusy = false;
  chatView.thread.addEventListener("change", () => {
    const { isBusy, turns } = chatView.thread;
    const [hasStarted, hasEnded] = [isBusy && !wasBusy, wasBusy && !isBusy];
    wasBusy = isBusy;
    if (hasEnded && !saveTabState()) showToast("chatNotSaved");
    if (chatView !== activeView) return;
    updateControls();
    if (hasStarted || !turns.length) setAutoScroll(hasStarted);
  });
}

for (const button of document.querySelectorAll("[data-icon]")) button.append(createIcon(button.dataset.icon));
for (const [hash, view] of Object.entries(views)) {
  view.element.hidden = true;
  if ("state" in view) view.state = registerTabState(hash, () => view.state) ?? {};
}
Object.values(chatViews).forEach(subscribeToThread);
getElement("view-container").append(notice, ...Object.values(views).map((view) => view.element));
getElement("theme").onclick = toggleTheme;
getElement("language").onclick = toggleLanguage;
getElement("new-chat").onclick = startNewChat;
window.onhashchange = navigate;
localizePage();
updateControls();
loadCatalog();
