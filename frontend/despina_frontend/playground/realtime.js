// The hands-free voice mode: a session of /v1/realtime, which goes on from a conversation and adds its turns to it.

import { callForJson } from "./api.js";
import { SAMPLE_RATE, listen, pcmOf, speaker, wavFile } from "./audio.js";
import { callsOf } from "./chat.js";
import { newTurn } from "./conversations.js";
import { byId, notify, redraw } from "./dom.js";
import { dataUrl, fromBase64, kindOf, quoted, toBase64 } from "./files.js";
import { canTranscribe, numberIn, readTools, textIn } from "./settings.js";
import { duration } from "./turn.js";

const FORMAT = { type: "audio/pcm", rate: SAMPLE_RATE };
const BYTES_PER_MS = (2 * SAMPLE_RATE) / 1000;
/** The socket outlasts the session, for the server to say how much of an interrupted answer was heard. */
const LINGER_MS = 1000;

function sessionSettings() {
  const transcription = canTranscribe() ? { model: "default" } : null;
  return {
    type: "realtime",
    instructions: textIn("system"),
    temperature: numberIn("temperature"),
    max_output_tokens: numberIn("max-tokens") ?? "inf",
    tools: readTools().map((tool) => ({ type: tool.type, ...tool.function })),
    audio: {
      input: { format: FORMAT, transcription, turn_detection: { type: byId("turn-detection").value } },
      output: { format: FORMAT, voice: textIn("voice") },
    },
    return_stage_metrics: true,
  };
}

async function contentOf(file) {
  if (kindOf(file) === "text") return { type: "input_text", text: await quoted(file) };
  if (kindOf(file) === "image") return { type: "input_image", image_url: await dataUrl(file) };
  if (file.name !== "recording.wav")
    throw new Error(`Voice mode cannot take ${file.name}. It takes images and text files.`);
  return { type: "input_audio", audio: (await dataUrl(new Blob([await pcmOf(file)]))).split(",")[1] };
}

async function itemsOf(turn) {
  const { role, text, files } = turn;
  const content = await Promise.all(files.map(contentOf));
  if (text) content.push({ type: role === "user" ? "input_text" : "output_text", text });
  const calls = callsOf(turn).map(({ id, name, arguments: given }) => ({
    type: "function_call",
    call_id: id,
    name,
    arguments: given,
  }));
  return [...(content.length ? [{ type: "message", role, content }] : []), ...calls];
}

export class VoiceSession {
  isMuted = false;
  #controller = new AbortController();
  #socket = null;
  #isListening = false;
  #isHearing = false;
  /** Turns by the id of their item. */
  #turns = new Map();
  /** The newest response: `{id, turn, itemId, speech, isCut}`. */
  #reply = null;
  /** The last turn, until the session has had the results of its calls. */
  #unanswered = null;

  /** `onFailure` gets the error that ends the session. */
  constructor(conversation, onFailure) {
    Object.assign(this, { conversation, onFailure });
  }

  get hasEnded() {
    return this.#controller.signal.aborted;
  }

  get isAnswering() {
    return this.#reply?.turn.status === "running";
  }

  get state() {
    if (!this.#isListening) return "Connecting";
    if (this.#isHearing) return "Hearing you";
    if (speaker.isPlaying) return "Speaking";
    if (this.isAnswering) return "Thinking";
    return this.isMuted ? "Muted" : "Listening";
  }

  async start() {
    speaker.stop();
    speaker.wake();
    try {
      await this.#connect(sessionSettings());
      for (const turn of this.conversation.turns) await this.#tell(turn);
      await listen((frame) => this.#sendAudio(frame), this.#controller.signal);
      this.#isListening = true;
      redraw();
    } catch (error) {
      this.#fail(error);
    }
  }

  end() {
    if (this.hasEnded) return;
    this.interrupt();
    this.#controller.abort();
    setTimeout(() => this.#socket?.close(), LINGER_MS);
    for (const turn of this.#turns.values()) if (turn.status === "running") this.#settle(turn);
    this.conversation.save();
  }

  /** Asks for a reply to the last turn: a typed message, or calls that have got their results. */
  async ask() {
    const last = this.conversation.turns.at(-1);
    try {
      if (last.role === "user") await this.#tell(last);
      else this.#returnResults(last);
      this.#send("response.create");
    } catch (error) {
      this.#fail(error);
    }
  }

  /** Stops the answer, and cuts it to what was heard. */
  interrupt() {
    const reply = this.#reply;
    const isOnSpeaker = speaker.turn === reply?.turn && !speaker.isReplaying;
    if (this.isAnswering) this.#send("response.cancel", { response_id: reply.id });
    if (this.isAnswering || (isOnSpeaker && speaker.isPlaying)) {
      const { turn, itemId: item_id, speech } = reply;
      turn.status = "interrupted";
      reply.isCut = true;
      if (speech.length) {
        const audio_end_ms = isOnSpeaker ? speaker.playedMs : 0;
        turn.speech = wavFile([new Blob(speech).slice(0, audio_end_ms * BYTES_PER_MS)], "answer.wav");
        this.#send("conversation.item.truncate", { item_id, content_index: 0, audio_end_ms });
        this.#send("conversation.item.retrieve", { item_id });
      }
      this.conversation.save();
    }
    speaker.stop();
  }

  #fail(error) {
    if (this.hasEnded) return;
    this.end();
    this.onFailure(error);
  }

  /** A browser can send a key only as a subprotocol, which cannot hold every key, so it gets a short-lived one. */
  async #connect(session) {
    const wanted = { expires_after: { seconds: 60 } };
    const { value: secret } = await callForJson("realtime/client_secrets", wanted, this.#controller.signal);
    const url = new URL(`v1/realtime?model=${encodeURIComponent(byId("chat-model").value)}`, location.href);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = (this.#socket = new WebSocket(url, ["realtime", `openai-insecure-api-key.${secret}`]));
    let cause = "The voice connection could not be opened. A proxy must let WebSockets through.";
    socket.onclose = () => this.#fail(new Error(cause));
    await new Promise((resolve, reject) => {
      socket.onmessage = ({ data }) => {
        const event = JSON.parse(data);
        cause = event.error?.message ?? "The voice connection was lost.";
        if (event.type === "session.created") this.#send("session.update", { session });
        else if (event.type === "session.updated") resolve();
        else if (event.type === "error") reject(new Error(cause));
        if (!this.hasEnded || event.type === "conversation.item.retrieved") this.#handle(event);
      };
    });
  }

  #send(type, fields) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  /** Silence goes out while muted, so that a turn in progress ends. */
  #sendAudio(frame) {
    if (this.isMuted) frame.fill(0);
    this.#send("input_audio_buffer.append", { audio: toBase64(frame.buffer) });
  }

  async #tell(turn) {
    this.#returnResults();
    for (const item of await itemsOf(turn)) this.#send("conversation.item.create", { item });
    this.#unanswered = turn;
  }

  #returnResults(turn = this.#unanswered) {
    this.#unanswered = null;
    for (const { id, result } of turn ? callsOf(turn) : []) {
      this.#send("conversation.item.create", { item: { type: "function_call_output", call_id: id, output: result } });
    }
  }

  /** A user's turn in which nothing was said is dropped. */
  #settle(turn) {
    const { turns } = this.conversation;
    turn.status = "done";
    if (!turn.text && !turn.files.length && turns.includes(turn)) turns.splice(turns.indexOf(turn), 1);
  }

  #handle(event) {
    const turn = this.#turns.get(event.item_id ?? event.item?.id);
    switch (event.type) {
      case "error":
        if (event.error.code !== "response_cancel_not_active") notify(event.error.message);
        break;
      case "input_audio_buffer.speech_started":
        this.#isHearing = true;
        this.interrupt();
        this.#returnResults();
        if (!turn) this.#turns.set(event.item_id, this.conversation.add(newTurn("user", { status: "running" })));
        break;
      case "input_audio_buffer.speech_stopped":
        this.#isHearing = false;
        break;
      case "input_audio_buffer.committed":
        if (!canTranscribe()) this.#send("conversation.item.retrieve", { item_id: event.item_id });
        break;
      case "conversation.item.input_audio_transcription.delta":
        turn.text += event.delta;
        break;
      case "conversation.item.input_audio_transcription.completed":
        turn.text = event.transcript.trim();
        this.#settle(turn);
        break;
      case "conversation.item.input_audio_transcription.failed":
        notify(event.error.message);
        this.#settle(turn);
        break;
      case "conversation.item.retrieved": {
        const [{ transcript, audio } = {}] = event.item.content;
        if (turn.role === "assistant") turn.text = transcript;
        else this.#settle(Object.assign(turn, { files: audio ? [wavFile([fromBase64(audio)], "recording.wav")] : [] }));
        break;
      }
      case "response.created":
        this.#reply = { id: event.response.id, turn: newTurn("assistant", { status: "running" }), speech: [] };
        speaker.begin(this.conversation.add(this.#reply.turn));
        break;
      default:
        if ((event.response_id ?? event.response?.id) !== this.#reply?.id || !this.#reply) return;
        this.#handleResponse(event, this.#reply);
    }
    this.conversation.saveSoon();
  }

  #handleResponse(event, reply) {
    const { turn } = reply;
    if (reply.isCut && event.type !== "response.done") return;
    switch (event.type) {
      case "response.output_text.delta":
      case "response.output_audio_transcript.delta":
        turn.text += event.delta;
        break;
      case "response.output_audio.delta":
        this.#turns.set((reply.itemId = event.item_id), turn);
        reply.speech.push(fromBase64(event.delta));
        speaker.play(turn, reply.speech.at(-1));
        break;
      case "response.output_item.done": {
        const { type, call_id: id, name, arguments: given } = event.item;
        if (type === "function_call") turn.calls.push({ id, name, arguments: given });
        break;
      }
      case "response.done": {
        const { status, status_details: details } = event.response;
        const { stage_metrics, first_audio_ms } = event.metrics ?? {};
        turn.stages = stage_metrics;
        turn.remarks = [first_audio_ms && `first sound after ${duration(first_audio_ms)}`];
        if (reply.isCut) break;
        turn.status = { completed: "done", incomplete: "length", cancelled: "interrupted", failed: "failed" }[status];
        turn.error = details?.error?.message;
        if (reply.speech.length) turn.speech = wavFile(reply.speech, "answer.wav");
        this.#unanswered = turn;
        this.conversation.save();
      }
    }
  }
}
