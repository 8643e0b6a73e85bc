// What the page says above the message box: a problem, or an offer to undo a change.

import { byId, showText } from "./dom.js";

const UNDO_MILLISECONDS = 12_000;

let undoTimer;

export const showNotice = (text) => showText(byId("notice"), text);

export function offerUndo(text, undo) {
  withdrawUndo();
  byId("undo-text").textContent = text;
  byId("undo").onclick = () => {
    withdrawUndo();
    undo();
  };
  byId("undo-offer").hidden = false;
  undoTimer = setTimeout(withdrawUndo, UNDO_MILLISECONDS);
}

export function withdrawUndo() {
  clearTimeout(undoTimer);
  byId("undo-offer").hidden = true;
}
