// Calls to the server. Paths are relative, so that the page also works behind a proxy's prefix.

import { byId } from "./dom.js";

const UNREACHABLE = "The server cannot be reached. Check that it is running.";
const LOST = "The connection to the server was lost.";

export class KeyError extends Error {
  name = "KeyError";
}

export const apiKey = () => byId("key").value.trim();

/** A plain object is sent as JSON. */
export async function call(path, body, signal) {
  const key = apiKey();
  if (/[^ -~]/.test(key)) throw new KeyError("The API key has a character that cannot be sent. Paste it again.");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (body?.constructor === Object) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(`v1/${path}`, { method: body ? "POST" : "GET", headers, body, signal }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(key ? "The server does not accept this API key." : "This server needs an API key.");
  }
  const answer = await response.json().catch(() => ({}));
  throw new Error(answer.error?.message ?? `The server answered with status ${response.status}.`);
}

export const callForJson = async (...request) => (await call(...request)).json();

/** The events of a stream, whose last has the stages' times. An error event is thrown, and so is an early end. */
export async function* stream(path, body, signal) {
  const response = await call(path, { ...body, stream: true, return_stage_metrics: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let [unfinished, isWhole] = ["", false];
  for (let part = await read(); !part.done; part = await read()) {
    const lines = part.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      isWhole ||= Boolean(event.metrics);
      yield event;
    }
  }
  if (!isWhole) throw new Error(LOST);
}
