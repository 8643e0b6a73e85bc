// Copying text.

import { showNotice } from "./notices.js";

const TICK_MILLISECONDS = 1500;

/** Copies `text`, and shows a tick on the button that asked for it. */
export async function copy(text, button) {
  try {
    if (navigator.clipboard) await navigator.clipboard.writeText(text);
    else copyByCommand(text);
  } catch {
    showNotice("The browser did not let the page copy. Select the text and copy it yourself.");
    return;
  }
  const icon = button.querySelector("use");
  icon.setAttribute("href", "#done-icon");
  setTimeout(() => icon.setAttribute("href", "#copy-icon"), TICK_MILLISECONDS);
}

/** A page that came over plain HTTP from another machine has no `navigator.clipboard`. */
function copyByCommand(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!isCopied) throw new Error("the copy command was refused");
}
