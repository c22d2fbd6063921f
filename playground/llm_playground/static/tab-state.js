// Keeps the user's work in sessionStorage, so that it survives a reload but not the tab.

import { sessionStore } from "./storage.js";

const gettersByKey = new Map();

/** Store the result of `getValue` under `key` at each save. Return the stored value, or null. */
export function registerTabState(key, getValue) {
  gettersByKey.set(key, getValue);
  return sessionStore.get(key);
}

/** Save every registered value, and return whether all were stored. */
export function saveTabState() {
  return [...gettersByKey].map(([key, getValue]) => sessionStore.set(key, getValue())).every(Boolean);
}

document.addEventListener("visibilitychange", saveTabState); // a hidden tab can be discarded with no event
window.onbeforeunload = (event) => {
  if (!saveTabState()) event.preventDefault();
};
