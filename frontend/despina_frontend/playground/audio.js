// The speaker and the microphone. All audio is mono 16-bit PCM at one rate.

import { byId, redraw } from "./dom.js";

export const SAMPLE_RATE = 24000;
const HEADER_BYTES = 44;
/** A chunk that finds nothing playing starts this late, so that the next may come a little late too. */
const LEAD_SECONDS = 0.05;

export function wavFile(chunks, name) {
  const pcm = new Blob(chunks);
  const [size, format] = [(bytes) => Uint32Array.of(bytes), Uint16Array.of(1, 1)];
  const rates = [Uint32Array.of(SAMPLE_RATE, 2 * SAMPLE_RATE), Uint16Array.of(2, 16)];
  const header = [
    "RIFF",
    size(HEADER_BYTES - 8 + pcm.size),
    "WAVEfmt ",
    size(16),
    format,
    ...rates,
    "data",
    size(pcm.size),
  ];
  return new File([...header, pcm], name, { type: "audio/wav" });
}

export const pcmOf = async (wav) => new Uint8Array(await wav.slice(HEADER_BYTES).arrayBuffer());

/** Plays one turn's speech at a time, chunk after chunk as they arrive. */
class Speaker {
  turn = null;
  isReplaying = false;
  #context = null;
  #sources = new Set();
  #end = 0;
  #queuedSeconds = 0;

  get isPlaying() {
    return this.#sources.size > 0;
  }

  get playedMs() {
    return Math.floor(1000 * Math.max(0, this.#queuedSeconds - Math.max(0, this.#end - this.#context.currentTime)));
  }

  /** Browsers allow sound only after a click or a key, so call this from one. */
  wake() {
    this.#context ??= new AudioContext({ sampleRate: SAMPLE_RATE });
    this.#context.resume();
  }

  begin(turn) {
    this.stop();
    this.wake();
    this.turn = turn;
  }

  play(turn, bytes) {
    const samples = new Int16Array(bytes.buffer, 0, bytes.length >> 1);
    if (turn !== this.turn || !samples.length) return;
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: SAMPLE_RATE });
    buffer.copyToChannel(
      new Float32Array(samples).map((sample) => sample / 32768),
      0,
    );
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    source.onended = () => this.#sources.delete(source) && redraw();
    this.#sources.add(source);
    if (this.#end <= this.#context.currentTime) this.#end = this.#context.currentTime + LEAD_SECONDS;
    source.start(this.#end);
    this.#end += buffer.duration;
    this.#queuedSeconds += buffer.duration;
    redraw();
  }

  async replay(turn) {
    this.begin(turn);
    this.isReplaying = true;
    this.play(turn, await pcmOf(turn.speech));
  }

  stop() {
    this.#sources.forEach((source) => source.stop());
    this.#sources.clear();
    this.turn = null;
    this.isReplaying = false;
    this.#end = this.#queuedSeconds = 0;
    redraw();
  }
}

export const speaker = new Speaker();

const MICROPHONE_FAULTS = {
  NotAllowedError: "The browser does not let this page use the microphone. Allow it in the site's settings.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

/** Gives `onFrame` an `Int16Array` every 40 ms, until `signal` aborts. */
export async function listen(onFrame, signal) {
  if (!navigator.mediaDevices) throw new Error("The browser gives a microphone only to localhost, or over HTTPS.");
  const audio = { channelCount: 1, echoCancellation: true, noiseSuppression: true };
  const input = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
    throw new Error(MICROPHONE_FAULTS[error.name] ?? error.message);
  });
  // At the device's own rate, since Firefox joins a microphone to no other.
  const context = new AudioContext();
  const close = () => {
    input.getTracks().forEach((track) => track.stop());
    context.close();
  };
  if (signal.aborted) return close();
  signal.addEventListener("abort", close);
  await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
  if (signal.aborted) return;
  const capture = new AudioWorkletNode(context, "capture", {
    numberOfOutputs: 0,
    processorOptions: { rate: SAMPLE_RATE },
  });
  capture.port.onmessage = ({ data: frame }) => {
    if (signal.aborted) return;
    byId("level").value = Math.sqrt(Math.max(...frame) / 32768) || 0;
    onFrame(frame);
  };
  context.createMediaStreamSource(input).connect(capture);
}
