// Joins the page's controls to the work.

import { call } from "./api.js";
import { attachedImages, listenForImages, showAttached } from "./attachments.js";
import { record, transcribe } from "./audio.js";
import { Chat, EXAMPLE_TOOLS, userMessage } from "./chat.js";
import { byId, element, notify } from "./dom.js";
import { generateMedia } from "./images.js";
import { Turn } from "./turn.js";

const JOBS = { chat: ["chat"], image: ["image", "video"] };

let models = [];
let chat = new Chat(returnResults);
let running = null;
let endRecording = null;

const mode = () => document.querySelector("[name=mode]:checked").value;
const modelsFor = (...jobs) => models.filter((model) => jobs.some((job) => model.jobs.includes(job)));

async function listModels() {
  try {
    models = (await (await call("models")).json()).data;
    notify("");
  } catch (error) {
    notify(error.message);
  }
  const hasOnlyImages = !modelsFor("chat").length && modelsFor(...JOBS.image).length;
  if (hasOnlyImages) document.querySelector("[value=image]").checked = true;
  showMode();
}

function showMode() {
  for (const part of document.querySelectorAll("[data-mode]")) part.hidden = part.dataset.mode !== mode();
  const choices = modelsFor(...JOBS[mode()]).map(({ id }) => element("option", { value: id }, id));
  if (mode() === "chat") choices.unshift(element("option", { value: "default" }, "Chosen by the server"));
  byId("model").replaceChildren(...choices);
  byId("speak").disabled = !modelsFor("speech").length;
  byId("microphone").disabled = !modelsFor("transcription", "audio").length;
}

/** One piece of work at a time. Returns whether it went well, or was stopped. */
async function run(work, showError) {
  running = new AbortController();
  [byId("send").hidden, byId("stop").hidden] = [true, false];
  try {
    await work(running.signal);
    return true;
  } catch (error) {
    if (!running.signal.aborted) showError(error.message);
    return running.signal.aborted;
  } finally {
    running = null;
    [byId("send").hidden, byId("stop").hidden] = [false, true];
  }
}

async function answer(work) {
  const turn = new Turn("assistant");
  turn.node.ariaBusy = "true";
  const succeeded = await run((signal) => work(turn, signal), (message) => turn.add(turn.error, message));
  turn.node.ariaBusy = "false";
  return succeeded;
}

async function send(earlierStages = []) {
  const [text, images] = [byId("text").value.trim(), attachedImages()];
  if (running || !(text || images.length)) return;
  if (!models.length) await listModels();
  const model = models.find(({ id }) => id === byId("model").value);
  if (mode() === "image" && !model) return notify("This server has no model for pictures.");
  notify("");
  byId("text").value = "";
  byId("attached").replaceChildren();
  const userTurn = new Turn("user");
  images.forEach((url) => userTurn.addImage(url, "Your picture"));
  userTurn.addText(text);
  const succeeded = await answer((turn, signal) =>
    mode() === "chat"
      ? chat.reply([userMessage(text, images)], turn, earlierStages, signal)
      : generateMedia(model, text, images, turn, earlierStages, signal),
  );
  if (!succeeded && !byId("text").value) {
    byId("text").value = text;
    showAttached(images);
  }
}

function returnResults(results) {
  if (running) return;
  new Turn("user").addText(results.map((result) => result.content).join("\n"));
  answer((turn, signal) => chat.reply(results, turn, [], signal));
}

async function toggleRecording() {
  const end = endRecording;
  if (running && !end) return;
  endRecording = end ? null : await record();
  Object.assign(byId("microphone"), { ariaPressed: String(!end), textContent: end ? "Record" : "Stop and send" });
  if (!end) return chat.stopAudio();
  const file = await end();
  while (running) await new Promise((resolve) => setTimeout(resolve, 100));
  let transcript;
  await run(async (signal) => (transcript = await transcribe(file, signal)), notify);
  if (!transcript) return;
  if (!transcript.text) return notify("No speech was heard.");
  byId("text").value = `${byId("text").value} ${transcript.text}`;
  await send(transcript.stages);
}

function stop() {
  running?.abort();
  chat.stopAudio();
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
byId("clear").onclick = () => {
  stop();
  chat = new Chat(returnResults);
  byId("turns").replaceChildren();
};
byId("stop").onclick = stop;
byId("speak").onchange = () => chat.stopAudio();
byId("microphone").onclick = () => toggleRecording().catch((error) => notify(error.message));
byId("example").onclick = () => (byId("tools").value = JSON.stringify(EXAMPLE_TOOLS, null, 1));
byId("modes").onchange = showMode;
byId("key").onchange = listModels;
listenForImages();
listModels();
