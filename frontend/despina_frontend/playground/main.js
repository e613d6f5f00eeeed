// Joins the page's controls to the work, and draws the page from its state.

import { KeyError } from "./api.js";
import { speaker } from "./audio.js";
import { chat, transcribe } from "./chat.js";
import { composer } from "./composer.js";
import { Conversation, conversations, loadConversations, newTurn } from "./conversations.js";
import { byId, notify, onRedraw, redraw } from "./dom.js";
import { generateMedia } from "./images.js";
import { drawTurns, scrollToEnd } from "./log.js";
import { VoiceSession } from "./realtime.js";
import {
  canHear,
  canSpeak,
  chatModelHas,
  fetchModels,
  hasListedModels,
  listModels,
  modelsFor,
  showError,
} from "./settings.js";
import { drawSidebar } from "./sidebar.js";

const REPLIES = { chat, images: generateMedia };

/** The conversation on the screen, and the last one of each mode. Others may still be getting a reply. */
let open = null;
const lastOpen = {};
let followedHash = null;
let voice = null;

const isAnswering = () => Boolean(open.running || voice?.isAnswering);

/** The address names the conversation, or the mode of a new one, so reloading and going back work. */
function follow() {
  const name = location.hash.slice(1);
  const hasOnlyImages = !modelsFor("chat").length && modelsFor("image", "video").length > 0;
  const mode = Object.hasOwn(REPLIES, name) ? name : (open?.mode ?? (hasOnlyImages ? "images" : "chat"));
  voice?.end();
  speaker.stop();
  composer.cancelEdit();
  composer.endRecording();
  if (open && !open.turns.length && open.id !== name) conversations.delete(open.id);
  open = conversations.get(name) ?? new Conversation(mode);
  followedHash = location.hash;
  lastOpen[open.mode] = open;
  byId("sidebar").hidePopover();
  scrollToEnd();
  draw();
}

function draw() {
  if (location.hash !== followedHash || !conversations.has(open?.id)) return follow();
  if (voice?.hasEnded) voice = null;
  const { mode, turns } = open;
  const { recording } = composer;
  const addressOf = (conversation) => (conversation?.turns.length ? conversation.id : null);
  if (turns.length && followedHash !== `#${open.id}`) history.replaceState(null, "", (followedHash = `#${open.id}`));
  document.title = turns.length ? `${open.title} · Despina` : "Despina";
  document.documentElement.style.colorScheme = byId("theme").value;
  for (const part of document.querySelectorAll("[data-mode]")) part.hidden = part.dataset.mode !== mode;
  for (const name of Object.keys(REPLIES)) {
    Object.assign(byId(`${name}-tab`), { hash: addressOf(lastOpen[name]) ?? name, ariaCurrent: String(name === mode) });
  }
  byId("new").hash = mode;
  byId("welcome").hidden = turns.length > 0;
  byId("no-image-model").hidden = !hasListedModels() || modelsFor("image", "video").length > 0;
  byId("stop").hidden = !(isAnswering() || speaker.isPlaying) || Boolean(recording);
  byId("send").hidden = Boolean(open.running);
  byId("speak").disabled = byId("voice").disabled = !canSpeak();
  byId("record").hidden = !modelsFor("transcription", "audio").length || Boolean(voice || recording);
  byId("talk").hidden =
    mode !== "chat" || !canHear() || !modelsFor("turn_detection").length || Boolean(voice || recording);
  byId("record").disabled = byId("talk").disabled = Boolean(open.running);
  byId("chat-model").disabled = byId("chat-settings").inert = Boolean(voice);
  byId("live").hidden = !voice && !recording;
  byId("mute").hidden = byId("hang-up").hidden = !voice;
  byId("mute").ariaPressed = String(Boolean(voice?.isMuted));
  byId("discard").hidden = !recording;
  byId("clock").textContent = recording ? composer.recordedTime : "";
  const state = voice?.state ?? (recording ? "Recording" : "");
  if (byId("state").textContent !== state) byId("state").textContent = state;
  composer.draw();
  drawSidebar(open);
  drawTurns(turns, ACTIONS, { edited: composer.edited, isIdle: !isAnswering(), canRewrite: !open.running && !voice });
}

/** Runs one request for a conversation, which Stop aborts. */
async function run(conversation, work) {
  conversation.running = new AbortController();
  redraw();
  try {
    return await work(conversation.running.signal);
  } finally {
    conversation.running = null;
    redraw();
  }
}

function reply(conversation, stages) {
  const history = [...conversation.turns];
  const turn = conversation.add(newTurn("assistant", { status: "running", stages }));
  speaker.stop();
  scrollToEnd();
  return run(conversation, async (signal) => {
    try {
      if (!hasListedModels()) await fetchModels(signal);
      await REPLIES[conversation.mode](history, turn, () => conversation.saveSoon(), signal);
      if (turn.status === "running") turn.status = "done";
    } catch (error) {
      if (signal.aborted) turn.status = "stopped";
      else Object.assign(turn, { status: "failed", error: error.message, needsKey: error instanceof KeyError });
    }
    conversation.save();
  });
}

function send(stages) {
  if (composer.recording) return sendRecording(composer.endRecording());
  const { text, files, edited } = composer;
  if (open.running || voice?.state === "Connecting" || !(text || files.length)) return;
  notify("");
  voice?.interrupt();
  if (open.turns.includes(edited)) open.turns.length = open.turns.indexOf(edited);
  composer.clear();
  open.add(newTurn("user", { text, files }));
  if (!voice) return reply(open, stages);
  scrollToEnd();
  voice.ask();
}

/** A model that hears gets the recording itself. Any other gets its transcript, which the user can then read and edit. */
async function sendRecording(file) {
  const conversation = open;
  if (!file || open.running) return;
  if (open.mode === "chat" && chatModelHas("audio")) {
    composer.files = [...composer.files, file];
    return send();
  }
  notify("");
  const transcript = await run(conversation, (signal) =>
    transcribe(file, signal).catch((error) => void (signal.aborted || showError(error, () => sendRecording(file)))),
  );
  if (!transcript) return;
  if (!transcript.text) return notify("No speech was heard.");
  composer.set({ text: `${composer.text} ${transcript.text}`.trim(), files: composer.files });
  if (open === conversation) send(transcript.stages);
}

function talk() {
  if (voice || open.running) return;
  notify("");
  composer.cancelEdit();
  voice = new VoiceSession(open, (error) => showError(error, talk));
  voice.start();
  draw();
  byId("hang-up").focus();
}

function stop() {
  open.running?.abort();
  voice?.interrupt();
  speaker.stop();
}

const ACTIONS = {
  edit: (turn) => composer.edit(turn),
  togglePlay: (turn) => {
    const wasPlaying = speaker.turn === turn && speaker.isPlaying;
    voice?.interrupt();
    if (wasPlaying) speaker.stop();
    else speaker.replay(turn);
  },
  reuse: (file) => {
    composer.set({ text: "", files: [file] });
    byId("text").focus();
  },
  regenerate: () => {
    if (open.running) return;
    composer.cancelEdit();
    open.turns.pop();
    reply(open);
  },
  answerCalls: () => {
    if (voice) voice.ask();
    else if (!open.running) reply(open);
  },
};

/** Send and Stop take each other's place, so the second click of a double click would undo the first. */
const onSingleClick = (id, act) =>
  (byId(id).onclick = (event) => {
    if (event.detail > 1) return;
    act();
    if (matchMedia("(pointer: fine)").matches) byId("text").focus();
  });

onSingleClick("send", () => send());
onSingleClick("stop", stop);
onSingleClick("record", () => composer.record());
onSingleClick("discard", () => composer.endRecording());
onSingleClick("hang-up", () => voice?.end());
byId("talk").onclick = talk;
byId("mute").onclick = () => {
  voice.isMuted = !voice.isMuted;
  redraw();
};
byId("text").onkeydown = (event) => {
  if (event.isComposing || event.shiftKey) return;
  const lastAsked = open.turns.findLast(({ role }) => role === "user");
  const isBlank = !byId("text").value && !composer.files.length;
  // A phone's keyboard has no Shift+Enter, so there Enter breaks the line.
  if (event.key === "Enter" && !matchMedia("(pointer: coarse)").matches) send();
  else if (event.key === "ArrowUp" && isBlank && lastAsked && !open.running && !voice) composer.edit(lastAsked);
  else return;
  event.preventDefault();
};
document.onkeydown = (event) => {
  if (event.key !== "Escape" || event.isComposing || document.querySelector(":popover-open")) return;
  if (composer.recording) composer.endRecording();
  else if (composer.edited) composer.cancelEdit();
  else stop();
};
for (const example of document.querySelectorAll("#welcome button")) {
  example.onclick = () => {
    composer.set({ text: example.textContent, files: composer.files });
    send();
  };
}
byId("speak").onchange = () => speaker.stop();
byId("search").oninput = redraw;
byId("new").onclick = () => {
  byId("sidebar").hidePopover();
  byId("text").focus();
};

await Promise.all([loadConversations(), listModels()]);
window.onhashchange = draw;
onRedraw(draw);
draw();
