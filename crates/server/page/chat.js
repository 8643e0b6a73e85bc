// The chat page. Text from the model or the server reaches the document only as text nodes.

const byId = (id) => document.getElementById(id);
const [scroller, turns, message, notice, settings, key] =
  ["scroller", "turns", "message", "notice", "settings", "key"].map(byId);
const form = settings.querySelector("form");

let history = [];
let takesMessages = true;
/** The AbortController of the reply that is being written. */
let running = null;

function showNotice(text) {
  notice.textContent = text;
  notice.hidden = !text;
}

async function call(path, init = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key.value) headers.Authorization = `Bearer ${key.value.trim()}`;
  const response = await fetch(`v1/${path}`, { ...init, headers });
  byId("key-hint").hidden = response.status !== 401;
  if (response.ok) return response;
  if (response.status === 401 && !settings.open) {
    settings.showModal();
    key.focus();
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function requestFor(text) {
  const { system, thinking, state, ...numbers } = Object.fromEntries(new FormData(form));
  const body = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  for (const [name, value] of Object.entries(numbers)) {
    if (value) body[name] = Number(value);
  }
  if (state) body.state = state;
  if (!takesMessages) return ["completions", { ...body, prompt: text }];
  if (thinking) body.thinking = thinking === "on";
  const opening = system.trim() ? [{ role: "system", content: system }] : [];
  return ["chat/completions", { ...body, messages: [...opening, ...history, { role: "user", content: text }] }];
}

/** Keeps the end in view through `change`, unless the reader has scrolled away from it. */
function following(change) {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

class Reply {
  constructor() {
    this.element = byId("reply").content.firstElementChild.cloneNode(true);
    this.element.ariaBusy = "true";
    this.details = this.element.querySelector("details");
    this.reasoning = this.element.querySelector(".reasoning").appendChild(new Text());
    this.answer = this.element.querySelector(".answer").appendChild(new Text());
    this.tokens = 0;
  }

  add({ choices: [choice], usage, timings }) {
    const reasoning = choice?.delta?.reasoning_content;
    const answer = choice?.delta?.content ?? choice?.text;
    if (reasoning) {
      if (this.details.hidden) Object.assign(this.details, { hidden: false, open: true });
      this.reasoning.appendData(reasoning);
    }
    if (answer) {
      if (!this.answer.length) this.details.open = false;
      this.answer.appendData(answer);
    }
    if (choice?.finish_reason === "length") this.ending = "cut short by the token limit";
    if (usage?.completion_tokens > this.tokens) {
      this.tokens = usage.completion_tokens;
      this.first ??= { time: performance.now(), tokens: this.tokens };
      this.speed = (1000 * (this.tokens - this.first.tokens)) / (performance.now() - this.first.time);
    }
    // The server's own figure, which comes last, is free of the network's delays.
    this.speed = timings?.predicted_per_second ?? this.speed;
    this.showFigures();
  }

  showFigures() {
    const count = this.tokens && `${this.tokens} ${this.tokens === 1 ? "token" : "tokens"}`;
    const speed = Number.isFinite(this.speed) && this.speed && `${this.speed.toFixed(1)} tokens/s`;
    this.element.querySelector(".figures").textContent = [count, speed, this.ending].filter(Boolean).join(" · ");
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

function setMessage(text) {
  if (message.value !== text) message.value = text;
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

async function send(text) {
  const question = Object.assign(document.createElement("article"), { className: "user", textContent: text });
  const reply = new Reply();
  turns.append(question, reply.element);
  scroller.scrollTop = scroller.scrollHeight;
  setRunning(new AbortController());
  const { signal } = running;
  try {
    const [path, body] = requestFor(text);
    const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
    for await (const chunk of chunks(response)) following(() => reply.add(chunk));
  } catch (error) {
    reply.ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) showNotice(error.message);
  }
  setRunning(null);
  reply.element.ariaBusy = "false";
  reply.showFigures();
  if (!question.isConnected) return;
  if (reply.ending === "failed" && !reply.tokens) {
    // The turn did not happen, so its text goes back to be sent again.
    question.remove();
    reply.element.remove();
    setMessage(message.value || text);
  } else {
    history.push({ role: "user", content: text }, { role: "assistant", content: reply.answer.data });
  }
}

async function describeModel() {
  try {
    const [model, ...states] = (await (await call("models")).json()).data;
    byId("model").textContent = model.id;
    takesMessages = model.has_chat_template;
    if (!takesMessages) byId("greeting").textContent = "This model has no chat template. It continues your text.";
    const chosen = form.elements.state.value;
    const options = states.map(({ id }) => new Option(id, id, false, id === chosen));
    form.elements.state.replaceChildren(new Option("None", ""), ...options);
    byId("state-choice").hidden = !states.length;
    showNotice("");
  } catch (error) {
    showNotice(error.message);
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = message.value;
  if (running || !text.trim()) return;
  setMessage("");
  showNotice("");
  send(text);
});
message.addEventListener("input", () => setMessage(message.value));
message.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    message.form.requestSubmit();
  }
});
byId("stop").addEventListener("click", () => {
  running?.abort();
  message.focus();
});
byId("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  turns.replaceChildren();
  showNotice("");
  message.focus();
});
byId("open-settings").addEventListener("click", () => settings.showModal());
settings.addEventListener("close", () => {
  localStorage.setItem("settings", JSON.stringify(Object.fromEntries(new FormData(form))));
  // The key is forgotten with the tab.
  sessionStorage.setItem("key", key.value);
  if (key.value || byId("key-hint").hidden) describeModel();
});

try {
  key.value = sessionStorage.getItem("key") ?? "";
  for (const [name, value] of Object.entries(JSON.parse(localStorage.getItem("settings")) ?? {})) {
    if (name !== "state" && form.elements[name]) form.elements[name].value = value;
  }
} catch {
  // Storage is blocked, or holds something else. The defaults serve.
}
describeModel();
