// JSON in the browser's local storage, which may be blocked, full, or hold another program's values.

import { showNotice } from "./notices.js";

export function storedKeys() {
  try {
    return Object.keys(localStorage);
  } catch {
    return [];
  }
}

/** The value of a key, or null if it has none that can be read. */
export function load(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

/** Stores a value, or removes the key if the value is null. A failure leaves the old value whole. */
export function store(key, value) {
  try {
    if (value === null) localStorage.removeItem(key);
    else localStorage.setItem(key, JSON.stringify(value));
  } catch {
    showNotice(
      "The browser's storage is full or blocked, so a reload would lose your latest changes. " +
        "Export this chat, or delete old ones.",
    );
  }
}
