// The message box, with its Send and Stop buttons. Each chat keeps its own draft.

import { byId } from "./dom.js";
import { load, store } from "./storage.js";
import { setText, setUpTextbox } from "./textbox.js";

const box = byId("message");

let shownKey;

const draftKey = (chat) => `draft:${chat?.id ?? "new"}`;

export const loadDraft = (chat) => String(load(draftKey(chat)) ?? "");

export const saveDraft = (chat, text) => store(draftKey(chat), text || null);

export const focusComposer = () => box.focus();

/** Shows the box for a chat, or for a new one if `chat` is undefined. */
export function showComposer(chat, isAnswering) {
  if (draftKey(chat) !== shownKey) setText(box, loadDraft(chat));
  shownKey = draftKey(chat);
  byId("send").hidden = isAnswering;
  byId("stop").hidden = !isAnswering;
}

export function setUpComposer({ send, stop }) {
  setUpTextbox(box);
  box.addEventListener("input", () => store(shownKey, box.value || null));
  box.form.addEventListener("submit", (event) => {
    event.preventDefault();
    box.focus();
    const text = box.value;
    if (byId("send").hidden || !text.trim()) return;
    setText(box, "");
    store(shownKey, null);
    send(text);
  });
  byId("stop").addEventListener("click", () => {
    box.focus();
    stop();
  });
}
