// The settings, which outlast a reload, and the models to choose from.

import { KeyError, callForJson } from "./api.js";
import { button, byId, element, notify, redraw } from "./dom.js";

const EXAMPLE_TOOL = {
  type: "function",
  function: {
    name: "get_weather",
    description: "The weather in a city now.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};

let models = [];

export const modelsFor = (...jobs) => models.filter((model) => jobs.some((job) => model.jobs.includes(job)));

/** With no choice, the first one answers whatever it can. */
const chatModel = () => models.find(({ id }) => id === byId("chat-model").value) ?? modelsFor("chat")[0];

export const chatModelHas = (job) => Boolean(chatModel()?.jobs.includes(job));
export const canTranscribe = () => modelsFor("transcription").length > 0;
export const canHear = () => canTranscribe() || chatModelHas("audio");
export const canSpeak = () => modelsFor("speech").length > 0 || chatModelHas("voice");

/** These two are undefined if the field is empty, so that JSON leaves it out. */
export const textIn = (id) => byId(id).value.trim() || undefined;
export const numberIn = (id) => (byId(id).value === "" ? undefined : Number(byId(id).value));

export function readTools() {
  let tools;
  try {
    tools = JSON.parse(textIn("tools") ?? "[]");
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
  if (!Array.isArray(tools)) throw new Error("The tools must be a JSON list.");
  return tools;
}

export function askForKey() {
  if (!byId("key").checkVisibility()) byId("settings").showPopover();
  byId("key").focus();
}

export const hasListedModels = () => models.length > 0;

export async function fetchModels(signal) {
  models = (await callForJson("models", undefined, signal)).data;
  const options = (...jobs) => modelsFor(...jobs).map(({ id }) => new Option(id, id));
  byId("chat-model").replaceChildren(new Option("Chosen by the server", "default"), ...options("chat"));
  byId("images-model").replaceChildren(...options("image", "video"));
  [byId("chat-model"), byId("images-model")].forEach(restore);
  redraw();
}

/** Shows an error above the composer, with its remedy. */
export function showError(error, retry) {
  notify(error.message, error instanceof KeyError ? button("Enter the key", askForKey) : button("Try again", retry));
}

export const listModels = () =>
  fetchModels().then(
    () => notify(""),
    (error) => showError(error, listModels),
  );

/** Not at the start, since asking would load a model that waits for its first use. */
async function listVoices() {
  const query = chatModelHas("voice") ? `?model=${encodeURIComponent(chatModel().id)}` : "";
  const { voices } = await callForJson(`audio/voices${query}`);
  byId("voices").replaceChildren(...voices.map(({ id }) => element("option", { value: id })));
}

/** The API key is forgotten with the tab. */
const storageOf = (field) => (field.id === "key" ? sessionStorage : localStorage);
const valueName = (field) => (field.type === "checkbox" ? "checked" : "value");

function restore(field) {
  const kept = JSON.parse(storageOf(field).getItem(`despina.${field.id}`));
  const isOffered = !field.options || [...field.options].some(({ value }) => value === kept);
  if (kept !== null && isOffered) field[valueName(field)] = kept;
}

function keep(field) {
  storageOf(field).setItem(`despina.${field.id}`, JSON.stringify(field[valueName(field)]));
  redraw();
}

for (const field of document.querySelectorAll("#settings :is(input, textarea, select), header select")) {
  restore(field);
  field.addEventListener("input", () => keep(field));
}
byId("key").onchange = listModels;
byId("voice").onfocus = () => listVoices().catch((error) => notify(error.message));
byId("example").onclick = () => {
  byId("tools").value = JSON.stringify([EXAMPLE_TOOL], null, 1);
  keep(byId("tools"));
};
