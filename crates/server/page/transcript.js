// The turns of the open chat.

import { byId } from "./dom.js";
import { followEnd } from "./scrolling.js";
import { TurnView } from "./turn.js";

const views = [];
let shownId;

/** Draws a chat, or none. `askAgain(index, question)` and `removeTurn(index)` are what its buttons do. */
export function showTranscript(chat, isAnswering, { askAgain, removeTurn }) {
  const turns = chat?.turns ?? [];
  const isAnotherChat = chat?.id !== shownId;
  shownId = chat?.id;
  for (const view of views.splice(isAnotherChat ? 0 : turns.length)) view.element.remove();

  for (const [index, turn] of turns.entries()) {
    if (index === views.length) {
      const view = new TurnView({
        askAgain: (question) => askAgain(index, question),
        remove: () => removeTurn(index),
      });
      views.push(view);
      byId("turns").append(view.element);
    }
    views[index].draw(turn, { isWriting: isAnswering && index === turns.length - 1, isLocked: isAnswering });
  }
  if (isAnotherChat) followEnd();
}
