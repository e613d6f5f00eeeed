// The message being written: its text, its files, and a recording.

import { SAMPLE_RATE, listen, speaker, wavFile } from "./audio.js";
import { byId, element, fill, iconButton, notify, redraw } from "./dom.js";
import { readAttachment } from "./files.js";
import { showFile } from "./turn.js";

const DRAFT = "despina.draft";

class Composer {
  files = [];
  /** The user's turn that sending will replace. */
  edited = null;
  /** `{frames, controller}` while the microphone records. */
  recording = null;
  #setAside = null;

  get text() {
    return byId("text").value.trim();
  }

  set({ text, files }) {
    byId("text").value = text;
    this.files = files;
    sessionStorage.setItem(DRAFT, text);
    redraw();
  }

  /** Empties it, and brings back the draft that an edit had displaced. */
  clear() {
    this.set(this.#setAside ?? { text: "", files: [] });
    this.edited = this.#setAside = null;
  }

  edit(turn) {
    this.#setAside ??= { text: this.text, files: this.files };
    this.edited = turn;
    this.set(turn);
    byId("text").focus();
  }

  cancelEdit() {
    if (this.edited) this.clear();
  }

  async attach(files) {
    for (const file of [...files]) {
      try {
        const copy = await readAttachment(file);
        this.files = [...this.files, copy];
      } catch (error) {
        notify(`${file.name} was not added: ${error.message}.`);
      }
    }
    redraw();
  }

  async record() {
    const recording = (this.recording = { frames: [], numSamples: 0, controller: new AbortController() });
    speaker.stop();
    const onFrame = (frame) => {
      recording.frames.push(frame);
      recording.numSamples += frame.length;
      redraw();
    };
    await listen(onFrame, recording.controller.signal).catch((error) => {
      if (recording !== this.recording) return;
      this.endRecording();
      notify(error.message);
    });
  }

  get recordedTime() {
    return new Date((1000 * this.recording.numSamples) / SAMPLE_RATE).toISOString().slice(14, 19);
  }

  /** Closes the microphone, and returns what it took, if anything. */
  endRecording() {
    const { frames, controller } = this.recording ?? {};
    controller?.abort();
    this.recording = null;
    redraw();
    return frames?.length ? wavFile(frames, "recording.wav") : null;
  }

  draw() {
    byId("editing").hidden = !this.edited;
    fill(byId("attached"), [this.files], () => this.files.map((file) => this.#attachment(file)));
  }

  #attachment(file) {
    const remove = () => {
      this.set({ text: byId("text").value, files: this.files.filter((each) => each !== file) });
      byId("text").focus();
    };
    return element("li", {}, showFile(file), iconButton("close", `Remove ${file.name}`, remove));
  }
}

export const composer = new Composer();

byId("text").value = sessionStorage.getItem(DRAFT) ?? "";
byId("text").oninput = () => sessionStorage.setItem(DRAFT, byId("text").value);
byId("cancel-edit").onclick = () => composer.cancelEdit();
byId("attach").onclick = () => byId("file").click();
byId("file").onchange = (event) => {
  composer.attach(event.target.files);
  event.target.value = "";
};
document.addEventListener("paste", ({ clipboardData }) => {
  // Office programs put an image of the copied text beside it.
  if (!clipboardData.types.includes("text/rtf")) composer.attach(clipboardData.files);
});
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop") composer.attach(event.dataTransfer.files);
  });
}
