// A reply from a language model, through /v1/chat/completions.

import { callForJson, stream } from "./api.js";
import { speaker, wavFile } from "./audio.js";
import { byId } from "./dom.js";
import { dataUrl, fromBase64, kindOf, quoted } from "./files.js";
import { canSpeak, numberIn, readTools, textIn } from "./settings.js";

const NO_RESULT = "The user gave no result.";

/** A reply's calls as the model gets them back: each with a result, and none that was cut short. */
export const callsOf = (turn) =>
  turn.status === "done" ? turn.calls.map((call) => ({ ...call, result: call.result ?? NO_RESULT })) : [];

async function partOf(file) {
  const kind = kindOf(file);
  if (kind === "text") return { type: "text", text: await quoted(file) };
  return { type: `${kind}_url`, [`${kind}_url`]: { url: await dataUrl(file) } };
}

export async function messagesOf(turn) {
  const { role, text, files } = turn;
  if (files.length) {
    const parts = await Promise.all(files.map(partOf));
    return [{ role, content: text ? [...parts, { type: "text", text }] : parts }];
  }
  const calls = callsOf(turn);
  if (!calls.length) return text ? [{ role, content: text }] : [];
  const tool_calls = calls.map(({ id, name, arguments: given }) => ({
    id,
    type: "function",
    function: { name, arguments: given },
  }));
  const results = calls.map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result }));
  return [{ role, content: text, reasoning_content: turn.reasoning, tool_calls }, ...results];
}

async function requestFor(history, speaks) {
  const system = textIn("system") ? [{ role: "system", content: textIn("system") }] : [];
  return {
    model: byId("chat-model").value,
    messages: [...system, ...(await Promise.all(history.map(messagesOf))).flat()],
    temperature: numberIn("temperature"),
    max_completion_tokens: numberIn("max-tokens"),
    enable_thinking: { on: true, off: false }[byId("think").value],
    tools: readTools(),
    tool_choice: byId("must-call").checked && history.at(-1).role === "user" ? "required" : undefined,
    ...(speaks && { modalities: ["text", "audio"], audio: { voice: textIn("voice"), format: "pcm16" } }),
  };
}

export async function chat(history, turn, changed, signal) {
  const speaks = byId("speak").checked && canSpeak();
  const speech = [];
  if (speaks) speaker.begin(turn);
  try {
    for await (const chunk of stream("chat/completions", await requestFor(history, speaks), signal)) {
      const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
      turn.text += delta.content ?? "";
      if (delta.reasoning_content) turn.reasoning = (turn.reasoning ?? "") + delta.reasoning_content;
      for (const { index, id, function: part } of delta.tool_calls ?? []) {
        (turn.calls[index] ??= { id, name: part.name, arguments: "" }).arguments += part.arguments;
      }
      if (delta.audio?.data) {
        speech.push(fromBase64(delta.audio.data));
        speaker.play(turn, speech.at(-1));
      }
      if (finish_reason === "length") turn.status = "length";
      if (chunk.metrics) {
        const rate = chunk.timings.predicted_per_second;
        turn.stages = [...(turn.stages ?? []), ...chunk.metrics.stage_metrics];
        turn.remarks = [rate && `${rate.toFixed(0)} tokens/s`, chunk.model.split("/").at(-1)];
      }
      changed();
    }
  } finally {
    if (speech.length) turn.speech = wavFile(speech, "answer.wav");
  }
}

export async function transcribe(file, signal) {
  const form = new FormData();
  form.append("file", file);
  form.append("return_stage_metrics", "true");
  const answer = await callForJson("audio/transcriptions", form, signal);
  return { text: answer.text.trim(), stages: answer.metrics.stage_metrics };
}
