// One question and its reply on the screen.

import { copy } from "./clipboard.js";
import { fromTemplate, showText, updateChildren } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { setText, setUpTextbox } from "./textbox.js";

const ENDINGS = { length: "cut short by the token limit", stopped: "stopped", unfinished: "unfinished" };

function figuresOf(turn, isWriting) {
  const figures = [
    turn.model,
    turn.tokens && `${turn.tokens} ${turn.tokens === 1 ? "token" : "tokens"}`,
    turn.speed && `${Number(turn.speed).toFixed(1)} tokens/s`,
    turn.wait && `first after ${Number(turn.wait).toFixed(2)} s`,
    !isWriting && ENDINGS[turn.ending],
  ];
  return figures.filter(Boolean).join(" · ");
}

export class TurnView {
  element = fromTemplate("turn");
  /** A copy of the turn as it was last drawn. */
  #drawn = {};
  #isLocked = false;

  /** `askAgain(question)` replaces the turn, and `remove()` deletes it. */
  constructor({ askAgain, remove }) {
    const onClick = (selector, listener) => this.#part(selector).addEventListener("click", listener);
    onClick(".copy-question", ({ currentTarget }) => copy(this.#drawn.question, currentTarget));
    onClick(".copy-answer", ({ currentTarget }) => copy(this.#drawn.answer, currentTarget));
    onClick(".answer", ({ target }) => {
      const button = target.closest(".copy-code");
      if (button) copy(button.closest("figure").querySelector("code").textContent, button);
    });
    onClick(".retry", () => askAgain(this.#drawn.question));
    onClick(".delete", remove);
    onClick(".edit", () => this.#startEditing());
    onClick(".cancel", () => this.#cancelEditing());

    const area = this.#part("textarea");
    setUpTextbox(area);
    area.form.addEventListener("keydown", ({ key }) => {
      if (key === "Escape") this.#cancelEditing();
    });
    area.form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#isLocked || !area.value.trim()) return;
      this.#showEditor(false);
      askAgain(area.value);
    });
  }

  /** While any reply of the chat is being written, its turns are locked against changes. */
  draw(turn, { isWriting, isLocked }) {
    if (turn.question !== this.#drawn.question) {
      this.#part(".question").textContent = turn.question;
      this.#showEditor(false);
    }
    if (turn.answer !== this.#drawn.answer || turn.reasoning !== this.#drawn.reasoning) this.#drawReply(turn);
    showText(this.#part(".problem"), turn.problem);
    showText(this.#part(".figures"), figuresOf(turn, isWriting));
    this.#part(".assistant").ariaBusy = String(isWriting);
    this.#part(".copy-answer").hidden = !turn.answer;
    for (const button of this.element.querySelectorAll(".change")) button.disabled = isLocked;
    this.#isLocked = isLocked;
    this.#drawn = { ...turn };
  }

  #drawReply(turn) {
    const details = this.#part("details");
    details.hidden = !turn.reasoning;
    // The reasoning opens when it starts and folds when the answer does. In between, the reader decides.
    const isReasoning = ({ reasoning, answer }) => Boolean(reasoning) && !answer;
    if (isReasoning(turn) !== isReasoning(this.#drawn)) details.open = isReasoning(turn);
    updateChildren(this.#part(".reasoning"), [new Text(turn.reasoning)]);

    const answer = this.#part(".answer");
    answer.classList.toggle("plain", Boolean(turn.isContinuation));
    updateChildren(answer, turn.isContinuation ? [new Text(turn.answer)] : renderMarkdown(turn.answer));
  }

  #startEditing() {
    const area = this.#part("textarea");
    setText(area, this.#drawn.question);
    this.#showEditor(true);
    area.focus();
  }

  #cancelEditing() {
    this.#showEditor(false);
    this.#part(".edit").focus();
  }

  #showEditor(isShown) {
    this.#part(".editor").hidden = !isShown;
    this.#part(".user").hidden = isShown;
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}
