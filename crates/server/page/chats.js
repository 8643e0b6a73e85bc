// The chats, and their copies in storage. Each has a key of its own, so tabs do not overwrite each other's.
//
// A chat is { version, id, updated, turns }. A turn is a question with its reply:
// { question, answer, reasoning, model, isContinuation, tokens, speed, wait, ending, problem }.

import { load, store, storedKeys } from "./storage.js";

const VERSION = 1;
const PREFIX = "chat:";
const TITLE_LENGTH = 80;

const chats = new Map();

function loadChat(id) {
  const chat = load(PREFIX + id);
  const isTurn = (turn) => ["question", "answer", "reasoning"].every((part) => typeof turn?.[part] === "string");
  if (chat?.version === VERSION && chat.id === id && Array.isArray(chat.turns) && chat.turns.every(isTurn)) {
    chats.set(id, chat);
  } else {
    chats.delete(id);
  }
}

for (const key of storedKeys()) {
  if (key.startsWith(PREFIX)) loadChat(key.slice(PREFIX.length));
}

export const findChat = (id) => chats.get(id);

export const newestChats = () => [...chats.values()].sort((a, b) => b.updated - a.updated);

export const newChatId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function createChat(turns) {
  const chat = { version: VERSION, id: newChatId(), updated: Date.now(), turns };
  addChat(chat);
  return chat;
}

export function addChat(chat) {
  chats.set(chat.id, chat);
  saveChat(chat);
}

/** Stores a chat, unless it has been deleted or replaced meanwhile. */
export function saveChat(chat) {
  if (chats.get(chat.id) === chat) store(PREFIX + chat.id, chat);
}

export function removeChat(chat) {
  chats.delete(chat.id);
  store(PREFIX + chat.id, null);
}

/** Follows what other tabs store. `listener` gets this tab's chat that the change has displaced, if any. */
export function watchOtherTabs(listener) {
  addEventListener("storage", ({ key }) => {
    if (!key?.startsWith(PREFIX)) return;
    const id = key.slice(PREFIX.length);
    const displaced = chats.get(id);
    loadChat(id);
    listener(displaced);
  });
}

export function titleOf(chat) {
  const opening = chat.turns[0]?.question.trim().slice(0, TITLE_LENGTH) ?? "Empty chat";
  return opening.replace(/\s+/g, " ");
}
