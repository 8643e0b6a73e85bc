// The chat page: what each of the user's actions does. The address names the open chat.

import { addChat, createChat, findChat, newChatId, removeChat, saveChat, watchOtherTabs } from "./chats.js";
import { focusComposer, loadDraft, saveDraft, setUpComposer, showComposer } from "./composer.js";
import { byId } from "./dom.js";
import { exportJson, exportMarkdown } from "./export.js";
import { preferModel, refreshModels } from "./models.js";
import { offerUndo, showNotice, withdrawUndo } from "./notices.js";
import { answer, isAnswering, stopAnswering } from "./replies.js";
import { followEnd } from "./scrolling.js";
import { setUpSidebar, showSidebar } from "./sidebar.js";
import { showTranscript } from "./transcript.js";

/** The open chat, or undefined for a new one, which is created by its first message. */
const openChat = () => findChat(location.hash.slice(1));

function drawTranscript() {
  showTranscript(openChat(), isAnswering(openChat()), { askAgain, removeTurn });
}

function draw() {
  const chat = openChat();
  drawTranscript();
  showSidebar(chat);
  showComposer(chat, isAnswering(chat));
  byId("export").disabled = !chat;
}

let isDrawingDue = false;
let pauseMilliseconds = 0;

/** Draws a growing reply. The model often shares the CPU, so drawing gets at most a tenth of the time. */
function drawSoon() {
  if (isDrawingDue) return;
  isDrawingDue = true;
  const drawAndTime = () => {
    const start = performance.now();
    isDrawingDue = false;
    drawTranscript();
    pauseMilliseconds = Math.max(80, 10 * (performance.now() - start));
  };
  setTimeout(() => requestAnimationFrame(drawAndTime), pauseMilliseconds);
}

function goTo(chat) {
  if (chat !== openChat()) history.pushState(null, "", chat ? `#${chat.id}` : location.pathname);
  draw();
  focusComposer();
}

function followAddress() {
  const model = openChat()?.turns.at(-1)?.model;
  if (model) preferModel(model);
  draw();
  focusComposer();
}

async function ask(chat, question) {
  showNotice("");
  withdrawUndo();
  const answering = answer(chat, question, drawSoon);
  goTo(chat);
  followEnd();
  await answering;
  draw();
}

function offerTurnsBack(text, chat, turns) {
  offerUndo(text, () => {
    stopAnswering(chat);
    chat.turns = turns;
    saveChat(chat);
    goTo(findChat(chat.id));
  });
}

/** Asks again from a turn. If others follow it, that starts a new chat, so that they are not lost. */
function askAgain(index, question) {
  const chat = openChat();
  const { turns } = chat;
  if (index < turns.length - 1) {
    ask(createChat(turns.slice(0, index)), question);
    return;
  }
  chat.turns = turns.slice(0, index);
  ask(chat, question);
  if (turns[index].answer) offerTurnsBack("The reply was replaced.", chat, turns);
}

function removeTurn(index) {
  const chat = openChat();
  const { turns } = chat;
  if (turns.length === 1) {
    deleteChat(chat);
    return;
  }
  chat.turns = turns.toSpliced(index, 1);
  saveChat(chat);
  goTo(chat);
  offerTurnsBack("The message was deleted.", chat, turns);
}

function deleteChat(chat) {
  const draft = loadDraft(chat);
  stopAnswering(chat);
  removeChat(chat);
  saveDraft(chat, "");
  goTo(openChat());
  offerUndo("The chat was deleted.", () => {
    addChat(chat);
    saveDraft(chat, draft);
    goTo(chat);
  });
}

/** Another tab has changed a chat while this one writes to it. Both versions are kept, as two chats. */
function splitOff(chat) {
  const wasOpen = openChat()?.id === chat.id;
  const draft = loadDraft(chat);
  chat.id = newChatId();
  addChat(chat);
  saveDraft(chat, draft);
  if (wasOpen) history.replaceState(null, "", `#${chat.id}`);
}

watchOtherTabs((displaced) => {
  if (isAnswering(displaced)) {
    if (findChat(displaced.id)) splitOff(displaced);
    else stopAnswering(displaced);
  }
  draw();
});

// A button often gives its place to another, such as Send to Stop, which a double click would press too.
function ignoreRepeatedClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}
addEventListener("mousedown", ignoreRepeatedClick, { capture: true });
addEventListener("click", ignoreRepeatedClick, { capture: true });

setUpComposer({
  send: (question) => ask(openChat() ?? createChat([]), question),
  stop: () => stopAnswering(openChat()),
});
setUpSidebar({ newChat: () => goTo(undefined), deleteChat });
byId("export-markdown").addEventListener("click", () => exportMarkdown(openChat()));
byId("export-json").addEventListener("click", () => exportJson(openChat()));
addEventListener("hashchange", followAddress);

followAddress();
refreshModels().catch((error) => showNotice(error.message));
