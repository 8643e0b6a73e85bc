// Keeps the end of the chat in view, until the reader scrolls up.

import { byId } from "./dom.js";

const NEAR_PIXELS = 40;

const scroller = byId("scroller");

let isFollowing = true;
let lastTop = 0;

function setFollowing(value) {
  isFollowing = value;
  byId("to-end").hidden = value;
}

export function followEnd() {
  setFollowing(true);
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

// Only a move upwards ends following. The distance alone would not do, since it also grows when the
// reply or the message box does.
scroller.addEventListener("scroll", () => {
  const distance = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  if (scroller.scrollTop < lastTop && distance > 1) setFollowing(false);
  else if (distance < NEAR_PIXELS) setFollowing(true);
  lastTop = scroller.scrollTop;
});

const sizes = new ResizeObserver(() => {
  if (isFollowing) followEnd();
});
sizes.observe(scroller);
sizes.observe(byId("turns"));

byId("to-end").addEventListener("click", followEnd);
