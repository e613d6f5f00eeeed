// Making and editing pictures, and making video.

import { stream } from "./api.js";
import { userMessage } from "./chat.js";
import { byId, numberIn } from "./dom.js";

export async function paint(model, prompt, pictures, turn, earlierStages, signal) {
  const body = {
    model: model.id,
    size: byId("size").value.trim() || undefined,
    num_inference_steps: numberIn("steps"),
    seed: numberIn("seed"),
  };
  const make = model.jobs.includes("image") ? draw : film;
  const { stages, seed } = await make(body, prompt, pictures, turn, signal);
  turn.time([...earlierStages, ...stages], `seed ${seed}`);
}

async function draw(body, prompt, pictures, turn, signal) {
  const edit = pictures.length > 0 && { images: pictures.map((image_url) => ({ image_url })) };
  const asked = { ...body, ...edit, prompt, partial_images: byId("previews").checked ? 3 : 0 };
  let last;
  for await (last of stream(edit ? "images/edits" : "images/generations", asked, signal)) {
    const url = `data:image/${last.output_format};base64,${last.b64_json}`;
    if (last.type.endsWith(".completed")) turn.picture(url, prompt, "final");
    else turn.picture(url, `Preview ${last.partial_image_index + 1}`, "preview");
  }
  return { stages: last.metrics.stage_metrics, seed: last.seed };
}

async function film(body, prompt, pictures, turn, signal) {
  const made = {};
  for await (const chunk of stream("chat/completions", { ...body, messages: [userMessage(prompt, pictures)] }, signal)) {
    for (const part of chunk.choices[0]?.delta.content ?? []) {
      turn.video(part.video_url.url);
      made.seed = part.seed;
    }
    made.stages = chunk.metrics?.stage_metrics;
  }
  return made;
}
