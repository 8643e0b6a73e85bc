// The API key, and the dialog that asks for it. The key is forgotten with the tab.

import { byId, showText } from "./dom.js";

const dialog = byId("access");
const field = byId("key");
const problem = byId("key-problem");

let key = null;
try {
  key = sessionStorage.getItem("key");
} catch {
  // Storage is blocked, so the key is asked for after each reload.
}

export const currentKey = () => key;

function keep(accepted) {
  key = accepted;
  try {
    sessionStorage.setItem("key", key);
  } catch {
    // As above.
  }
}

/** Asks until `isAccepted` says yes to a key, and gives false if the user closes the dialog instead. */
export function askForKey(isAccepted) {
  dialog.querySelector("form").onsubmit = async (event) => {
    event.preventDefault();
    const candidate = field.value.trim();
    try {
      if (!(await isAccepted(candidate))) throw new Error("The server refused this key.");
      keep(candidate);
      dialog.close("accepted");
    } catch (error) {
      showText(problem, error.message);
      field.select();
    }
  };
  if (!dialog.open) {
    field.value = "";
    showText(problem, key ? "The server no longer takes the key that you gave." : "");
    dialog.returnValue = "";
    dialog.showModal();
  }
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "accepted"), { once: true });
  });
}
