// A text area in a form that grows with its text, and submits on Enter.

/** Its parent holds an invisible copy of the text, which gives both their height (see `.growing`). */
export function setText(area, text) {
  if (area.value !== text) area.value = text;
  area.parentElement.dataset.text = text;
}

export function setUpTextbox(area) {
  area.addEventListener("input", () => setText(area, area.value));
  area.addEventListener("keydown", (event) => {
    // Safari ends a composition before the Enter that confirms it, which then has the code 229.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key === "Enter" && !event.shiftKey && !isComposing) {
      event.preventDefault();
      area.form.requestSubmit();
    }
  });
}
