// The list of chats. On a narrow screen it slides over the page.

import { findChat, newestChats, titleOf } from "./chats.js";
import { byId, fromTemplate, updateChildren } from "./dom.js";
import { isAnswering } from "./replies.js";

const list = byId("chats");
const search = byId("search");

let openChat;

function mentions(chat, words) {
  return chat.turns.some(({ question, answer }) => `${question}\n${answer}`.toLowerCase().includes(words));
}

function entryFor(chat) {
  const entry = fromTemplate("chat-entry");
  entry.dataset.id = chat.id;
  entry.classList.toggle("answering", isAnswering(chat));
  const link = entry.querySelector("a");
  link.href = `#${chat.id}`;
  link.textContent = titleOf(chat);
  link.title = new Date(chat.updated).toLocaleString();
  if (chat === openChat) link.ariaCurrent = "page";
  return entry;
}

export function showSidebar(chat) {
  openChat = chat;
  const words = search.value.trim().toLowerCase();
  const chats = newestChats().filter((chat) => !words || mentions(chat, words));
  updateChildren(list, chats.map(entryFor));
  const isFruitless = words && !chats.length;
  byId("list-note").textContent = isFruitless ? "No chat has these words." : "Chats are kept in this browser.";
}

function slide(isOut) {
  document.body.classList.toggle("sidebar-out", isOut);
  byId("open-sidebar").ariaExpanded = String(isOut);
}

export function setUpSidebar({ newChat, deleteChat }) {
  search.addEventListener("input", () => showSidebar(openChat));
  list.addEventListener("click", ({ target }) => {
    if (target.closest("button")) deleteChat(findChat(target.closest("li").dataset.id));
    if (target.closest("button, a")) slide(false);
  });
  byId("new-chat").addEventListener("click", () => {
    slide(false);
    newChat();
  });
  byId("open-sidebar").addEventListener("click", () => {
    slide(true);
    byId("new-chat").focus();
  });
  byId("shade").addEventListener("click", () => slide(false));
  addEventListener("keydown", ({ key }) => {
    if (key === "Escape") slide(false);
  });
}
