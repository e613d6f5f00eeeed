// Image generation and editing, and video generation. Each prompt stands alone.

import { stream } from "./api.js";
import { messagesOf } from "./chat.js";
import { byId } from "./dom.js";
import { dataUrl, fromBase64 } from "./files.js";
import { modelsFor, numberIn, textIn } from "./settings.js";

export async function generateMedia(history, turn, changed, signal) {
  const model = modelsFor("image", "video").find(({ id }) => id === byId("images-model").value);
  if (!model) throw new Error("This server has no model for images.");
  const body = {
    model: model.id,
    size: textIn("size"),
    negative_prompt: textIn("negative"),
    num_inference_steps: numberIn("steps"),
    seed: numberIn("seed"),
  };
  const generate = model.jobs.includes("image") ? generateImage : generateVideo;
  for await (const { type, base64, seed, isPreview, metrics } of generate(body, history.at(-1), signal)) {
    if (base64) {
      const file = new File([fromBase64(base64)], `despina-${seed ?? "preview"}.${type.split("/")[1]}`, { type });
      if (isPreview) turn.previews = [...(turn.previews ?? []), file];
      else Object.assign(turn, { files: [...turn.files, file], remarks: [`seed ${seed}`] });
    }
    if (metrics) turn.stages = [...(turn.stages ?? []), ...metrics.stage_metrics];
    changed();
  }
}

async function* generateImage(body, { text, files }, signal) {
  const images = (await Promise.all(files.map(dataUrl))).map((image_url) => ({ image_url }));
  const request = { ...body, prompt: text, partial_images: byId("previews").checked ? 3 : 0 };
  const [path, edit] = images.length ? ["images/edits", { images }] : ["images/generations"];
  for await (const event of stream(path, { ...request, ...edit }, signal)) {
    const { output_format, b64_json: base64, seed, metrics } = event;
    yield { type: `image/${output_format}`, base64, seed, metrics, isPreview: !event.type.endsWith(".completed") };
  }
}

async function* generateVideo(body, prompt, signal) {
  for await (const chunk of stream("chat/completions", { ...body, messages: await messagesOf(prompt) }, signal)) {
    for (const { video_url, seed } of chunk.choices[0]?.delta.content ?? []) {
      const [type, base64] = video_url.url.slice("data:".length).split(";base64,");
      yield { type, base64, seed };
    }
    yield { metrics: chunk.metrics };
  }
}
