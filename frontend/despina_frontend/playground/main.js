// Joins the page's controls to the work.

import { call } from "./api.js";
import { attachedPictures, showAttached, takePictures } from "./attachments.js";
import { Chat, EXAMPLE_TOOLS, userMessage } from "./chat.js";
import { byId, element, notify } from "./dom.js";
import { paint } from "./painting.js";
import { record, transcribe } from "./sound.js";
import { Turn } from "./turn.js";

const JOBS = { chat: ["chat"], image: ["image", "video"] };

let models = [];
let chat = new Chat(returnResults);
let running = null;
let endRecording = null;

const mode = () => document.querySelector("[name=mode]:checked").value;
const able = (...jobs) => models.filter((model) => jobs.some((job) => model.jobs.includes(job)));

async function listModels() {
  try {
    models = (await (await call("models")).json()).data;
    notify("");
  } catch (error) {
    notify(error.message);
  }
  if (!able("chat").length && able(...JOBS.image).length) document.querySelector("[value=image]").checked = true;
  showMode();
}

function showMode() {
  for (const part of document.querySelectorAll("[data-mode]")) part.hidden = part.dataset.mode !== mode();
  const choices = able(...JOBS[mode()]).map(({ id }) => element("option", { value: id }, id));
  if (mode() === "chat") choices.unshift(element("option", { value: "default" }, "Chosen by the server"));
  byId("model").replaceChildren(...choices);
  byId("speak").disabled = !able("speech").length;
  byId("microphone").disabled = !able("transcription").length;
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
  const wentWell = await run((signal) => work(turn, signal), (message) => turn.add(turn.error, message));
  turn.node.ariaBusy = "false";
  return wentWell;
}

async function send(earlierStages = []) {
  const [text, pictures] = [byId("text").value.trim(), attachedPictures()];
  if (running || !(text || pictures.length)) return;
  if (!models.length) await listModels();
  const painter = models.find(({ id }) => id === byId("model").value);
  if (mode() === "image" && !painter) return notify("This server has no model for pictures.");
  notify("");
  byId("text").value = "";
  byId("attached").replaceChildren();
  const asked = new Turn("user");
  pictures.forEach((url) => asked.picture(url, "Your picture"));
  asked.write(text);
  const wentWell = await answer((turn, signal) =>
    mode() === "chat"
      ? chat.reply([userMessage(text, pictures)], turn, earlierStages, signal)
      : paint(painter, text, pictures, turn, earlierStages, signal),
  );
  if (!wentWell && !byId("text").value) {
    byId("text").value = text;
    showAttached(pictures);
  }
}

function returnResults(results) {
  if (running) return;
  new Turn("user").write(results.map((result) => result.content).join("\n"));
  answer((turn, signal) => chat.reply(results, turn, [], signal));
}

async function toggleRecording() {
  const end = endRecording;
  if (running && !end) return;
  endRecording = end ? null : await record();
  Object.assign(byId("microphone"), { ariaPressed: String(!end), textContent: end ? "Record" : "Stop and send" });
  if (!end) return chat.hush();
  const file = await end();
  while (running) await new Promise((resolve) => setTimeout(resolve, 100));
  let heard;
  await run(async (signal) => (heard = await transcribe(file, signal)), notify);
  if (!heard) return;
  if (!heard.text) return notify("No speech was heard.");
  byId("text").value = `${byId("text").value} ${heard.text}`;
  await send(heard.stages);
}

function stop() {
  running?.abort();
  chat.hush();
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
byId("speak").onchange = () => chat.hush();
byId("microphone").onclick = () => toggleRecording().catch((error) => notify(error.message));
byId("example").onclick = () => (byId("tools").value = JSON.stringify(EXAMPLE_TOOLS, null, 1));
byId("modes").onchange = showMode;
byId("key").onchange = listModels;
takePictures();
listModels();
