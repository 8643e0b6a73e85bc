// Small helpers for the document.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => document.importNode(byId(id).content.firstElementChild, true);

/** Shows `text` in an element, or hides the element if there is none. */
export function showText(element, text = "") {
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

/**
 * Makes the children of `parent` equal to `wanted`. Nodes that are already right stay in place, so
 * that a selection, a scrolled block and a half-made click all survive while a reply grows.
 */
export function updateChildren(parent, wanted) {
  const present = [...parent.childNodes];
  for (const extra of present.slice(wanted.length)) extra.remove();
  for (const [index, node] of wanted.entries()) {
    if (present[index]) updateNode(present[index], node);
    else parent.append(node);
  }
}

function updateNode(present, wanted) {
  if (present.isEqualNode(wanted)) return;
  if (present instanceof Text && wanted instanceof Text && wanted.data.startsWith(present.data)) {
    present.appendData(wanted.data.slice(present.length));
  } else if (present.cloneNode().isEqualNode(wanted.cloneNode())) {
    updateChildren(present, [...wanted.childNodes]);
  } else {
    present.replaceWith(wanted);
  }
}
