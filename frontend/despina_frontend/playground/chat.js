// The conversation with a language model.

import { stream } from "./api.js";
import { byId, element, numberIn } from "./dom.js";
import { Speaker } from "./sound.js";

export const EXAMPLE_TOOLS = [
  {
    type: "function",
    function: {
      name: "get_weather",
      description: "The weather in a city now.",
      parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
    },
  },
];

export function userMessage(text, pictures) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

export class Chat {
  #messages = [];
  #speaker = null;
  #forms = [];

  /** `onResults` gets the messages that answer a reply's calls, once the user has typed them all. */
  constructor(onResults) {
    this.onResults = onResults;
  }

  hush() {
    this.#speaker?.close();
  }

  /** The history takes `added` only with a reply, so that a refused message does not spoil the later ones. */
  async reply(added, turn, earlierStages, signal) {
    const body = this.#body(added);
    this.hush();
    this.#speaker = body.audio ? new Speaker() : null;
    const reply = { role: "assistant", content: "" };
    const calls = [];
    let cut = "";
    try {
      for await (const chunk of stream("chat/completions", body, signal)) {
        const choice = chunk.choices[0];
        if (choice) this.#show(choice.delta, turn, reply, calls);
        if (choice?.finish_reason === "length") cut = "cut off at the limit";
        if (!chunk.metrics) continue;
        const rate = chunk.timings.predicted_per_second;
        turn.time([...earlierStages, ...chunk.metrics.stage_metrics], rate && `${rate.toFixed(0)} tokens/s`, cut);
      }
    } finally {
      if (reply.content || calls.length) {
        this.#messages.push(...added, reply);
        this.#askForResults(reply, calls);
      }
    }
  }

  #body(added) {
    const system = byId("system").value.trim();
    const tools = readTools();
    const speaks = byId("speak").checked;
    return {
      model: byId("model").value,
      messages: [...(system ? [{ role: "system", content: system }] : []), ...this.#messages, ...added],
      temperature: numberIn("temperature"),
      max_completion_tokens: numberIn("max-tokens"),
      enable_thinking: byId("think").checked || undefined,
      tools,
      tool_choice: byId("must-call").checked && added[0].role === "user" ? "required" : undefined,
      ...(speaks && { modalities: ["text", "audio"], audio: { voice: "alloy", format: "pcm16" } }),
    };
  }

  #show(delta, turn, reply, calls) {
    if (delta.reasoning_content) turn.think(delta.reasoning_content);
    if (delta.audio?.data) this.#speaker.play(delta.audio.data);
    if (delta.content) turn.write(delta.content);
    reply.content += delta.content ?? "";
    for (const { index, id, function: part } of delta.tool_calls ?? []) {
      calls[index] ??= { id, name: part.name, ...turn.call(part.name) };
      calls[index].code.append(part.arguments);
    }
  }

  /** Calls enter the history only with their results, since a template may refuse one without. */
  #askForResults(reply, calls) {
    this.#forms.splice(0).forEach((form) => form.remove());
    if (!calls.length) return;
    const inputs = calls.map(({ name }) => element("input", { required: true, placeholder: `The result of ${name}` }));
    const form = element("form", {}, ...inputs, element("button", {}, "Return"));
    form.onsubmit = (event) => {
      event.preventDefault();
      reply.tool_calls = calls.map(({ id, name, code }) => ({
        id,
        type: "function",
        function: { name, arguments: code.textContent },
      }));
      this.onResults(calls.map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: inputs[index].value })));
    };
    calls.at(-1).box.append(form);
    this.#forms.push(form);
    inputs[0].focus();
  }
}

function readTools() {
  try {
    return byId("tools").value.trim() ? JSON.parse(byId("tools").value) : undefined;
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
}
