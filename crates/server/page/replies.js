// Asks the server for replies, and fills in their turns. Several chats can be answered at once.

import { streamCompletion } from "./api.js";
import { saveChat } from "./chats.js";
import { chosenModel, isContinuing, refreshModels } from "./models.js";
import { samplingFields, systemMessage, thinking } from "./settings.js";

const SAVE_MILLISECONDS = 1000;

/** The AbortController of each chat whose last turn is being answered. */
const running = new Map();

export const isAnswering = (chat) => running.has(chat);

export function stopAnswering(chat) {
  running.get(chat)?.abort();
  running.delete(chat);
}

/** A chat as OpenAI's messages. Earlier turns with no answer are left out: templates need roles to alternate. */
export function messagesOf(chat) {
  const messages = systemMessage() ? [{ role: "system", content: systemMessage() }] : [];
  for (const turn of chat.turns) {
    if (turn.answer || turn === chat.turns.at(-1)) messages.push({ role: "user", content: turn.question });
    if (turn.answer) messages.push({ role: "assistant", content: turn.answer });
  }
  return messages;
}

/** Adds a turn to a chat, and calls `onProgress` as its reply grows. A failure is recorded in the turn. */
export async function answer(chat, question, onProgress) {
  const turn = { question, answer: "", reasoning: "", ending: "unfinished" };
  chat.turns = [...chat.turns, turn];
  chat.updated = Date.now();
  saveChat(chat);

  const controller = new AbortController();
  running.set(chat, controller);
  const saving = setInterval(() => saveChat(chat), SAVE_MILLISECONDS);
  try {
    await receive(chat, turn, controller.signal, onProgress);
  } catch (error) {
    turn.ending = controller.signal.aborted ? "stopped" : "failed";
    if (turn.ending === "failed") turn.problem = error.message;
  }
  clearInterval(saving);
  if (running.get(chat) === controller) running.delete(chat);
  saveChat(chat);
}

async function receive(chat, turn, signal, onProgress) {
  // The server may have been restarted with other models since the last message.
  await refreshModels(signal);
  const model = chosenModel();
  turn.model = model.id;
  turn.isContinuation = isContinuing(model);

  const body = {
    model: model.id,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
    ...samplingFields(),
  };
  const chunks = turn.isContinuation
    ? streamCompletion("completions", { ...body, prompt: turn.question }, signal)
    : streamCompletion("chat/completions", { ...body, messages: messagesOf(chat), thinking: thinking() }, signal);

  const measure = speedometer(turn);
  let finishReason;
  for await (const chunk of chunks) {
    const [choice] = chunk.choices;
    turn.reasoning += choice?.delta?.reasoning_content ?? "";
    turn.answer += choice?.delta?.content ?? choice?.text ?? "";
    finishReason = choice?.finish_reason ?? finishReason;
    measure(chunk);
    onProgress();
  }
  turn.ending = finishReason === "length" ? "length" : "finished";
}

/** A function that updates a turn's figures from each chunk. */
function speedometer(turn) {
  let first;
  return ({ usage, timings }) => {
    if (usage?.completion_tokens > (turn.tokens ?? 0)) {
      turn.tokens = usage.completion_tokens;
      first ??= { time: performance.now(), tokens: turn.tokens };
      const seconds = (performance.now() - first.time) / 1000;
      if (seconds > 0) turn.speed = (turn.tokens - first.tokens) / seconds;
    }
    // The server's own figures, which come last, are free of the network's delays.
    if (timings) {
      turn.speed = timings.predicted_per_second;
      turn.wait = timings.first_token_ms / 1000;
    }
  };
}

addEventListener("pagehide", () => {
  for (const chat of running.keys()) saveChat(chat);
});
