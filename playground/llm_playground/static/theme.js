// The color theme, which follows the system until the user selects one.

import { preferenceStore } from "./storage.js";

const root = document.documentElement;
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

root.dataset.theme = preferenceStore.get("theme") ?? "";

export function toggleTheme() {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : systemIsDark.matches;
  root.dataset.theme = isDark ? "light" : "dark";
  preferenceStore.set("theme", root.dataset.theme);
}
