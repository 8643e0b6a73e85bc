// A chat as a file.

import { titleOf } from "./chats.js";
import { messagesOf } from "./replies.js";

function download(chat, extension, text) {
  const words = titleOf(chat).match(/[\p{L}\p{M}\p{N}]+/gu) ?? ["chat"];
  const link = document.createElement("a");
  link.download = `${words.slice(0, 6).join("-")}.${extension}`;
  link.href = URL.createObjectURL(new Blob([text]));
  link.click();
  URL.revokeObjectURL(link.href);
}

export function exportMarkdown(chat) {
  const sections = chat.turns.map((turn) => {
    const reasoning = turn.reasoning && turn.reasoning.trim().replace(/^/gm, "> ");
    const parts = ["## You", turn.question, `## ${turn.model ?? "Model"}`, reasoning, turn.answer];
    return parts.filter(Boolean).join("\n\n");
  });
  download(chat, "md", `${sections.join("\n\n")}\n`);
}

export function exportJson(chat) {
  const request = { model: chat.turns.at(-1)?.model, messages: messagesOf(chat) };
  download(chat, "json", `${JSON.stringify(request, null, 2)}\n`);
}
