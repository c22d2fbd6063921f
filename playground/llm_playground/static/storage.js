// Web Storage wrappers. If storage is unavailable, values are not persisted.

function createJsonStore(getStorage, prefix) {
  return {
    get(key) {
      try {
        return JSON.parse(getStorage().getItem(prefix + key));
      } catch {
        return null;
      }
    },
    /** Store `value`, and return whether that succeeded. */
    set(key, value) {
      try {
        getStorage().setItem(prefix + key, JSON.stringify(value));
        return true;
      } catch {
        return false; // storage is disabled or full
      }
    },
  };
}

export const preferenceStore = createJsonStore(() => localStorage, "llmservice:");
// Several services may share a host, each under its own path.
export const sessionStore = createJsonStore(() => sessionStorage, `llmservice:${location.pathname}:`);
