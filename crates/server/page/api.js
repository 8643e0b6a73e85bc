// Calls to the server. Each failure is an Error whose message tells the user what happened.

import { askForKey, currentKey } from "./access.js";

const UNREACHABLE = `The server at ${location.host} cannot be reached. Check that it is running, and your connection.`;
const CUT_OFF = "The connection to the server was lost before the reply ended.";

async function request(path, key, init) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  try {
    return await fetch(`v1/${path}`, { ...init, headers });
  } catch {
    throw new Error(UNREACHABLE);
  }
}

async function isAccepted(key) {
  const response = await request("models", key);
  return response.status !== 401;
}

/** A successful response. If the server wants a key, the user is asked, and the call is made again. */
async function call(path, init) {
  let response = await request(path, currentKey(), init);
  if (response.status === 401) {
    const isGiven = await askForKey(isAccepted);
    if (!isGiven) throw new Error("This server needs its API key. The page asks for it when you send or retry.");
    response = await request(path, currentKey(), init);
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

export async function listModels(signal) {
  const response = await call("models", { signal });
  const { data } = await response.json();
  return data;
}

/** The chunks of a streamed completion. */
export async function* streamCompletion(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(CUT_OFF);
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
