// The conversations, which the browser keeps in IndexedDB. The screen and each request are both made from their turns.

import { notify, redraw } from "./dom.js";

const SAVE_MS = 1000;

/**
 * `status` is "running", "done", "stopped", "interrupted", "length" or "failed". A reply may also get `reasoning`,
 * `previews`, `speech` (a WAV file), `error`, `needsKey`, `stages` and `remarks`.
 * A call has `id`, `name`, `arguments` and `result`.
 */
export const newTurn = (role, fields) => ({ role, text: "", files: [], calls: [], status: "done", ...fields });

export const conversations = new Map();

export class Conversation {
  turns = [];
  /** The `AbortController` of the request that is being answered. */
  running = null;
  #timer = null;

  /** `mode` is "chat" or "images". */
  constructor(mode, id = crypto.getRandomValues(new Uint32Array(2)).join("")) {
    Object.assign(this, { mode, id });
    conversations.set(id, this);
  }

  get title() {
    const first = this.turns.find((turn) => turn.text);
    return this.name || first?.text.slice(0, 80) || this.turns[0]?.files[0]?.name || "Untitled";
  }

  add(turn) {
    this.turns.push(turn);
    this.save();
    return turn;
  }

  /** For the pieces of a stream, which are too many to save one by one. */
  saveSoon() {
    this.#timer ??= setTimeout(() => this.save(), SAVE_MS);
    redraw();
  }

  save() {
    clearTimeout(this.#timer);
    this.#timer = null;
    redraw();
    if (!conversations.has(this.id) || !(this.turns.length || this.updated)) return;
    const { id, mode, name, turns } = this;
    this.updated = Date.now();
    write(id, (store) => store.put({ id, mode, name, turns, updated: this.updated }));
  }

  delete() {
    this.running?.abort();
    conversations.delete(this.id);
    write(this.id, (store) => store.delete(this.id));
    redraw();
  }
}

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const opening = indexedDB.open("despina");
opening.onupgradeneeded = () => opening.result.createObjectStore("conversations", { keyPath: "id" });
const database = result(opening);
const openStore = async (mode) => (await database).transaction("conversations", mode).objectStore("conversations");
const warn = (error) => notify(`The browser cannot keep conversations: ${error.message || error.name}`);

/** Tells the page's other tabs of each write, so that none saves an old copy over it. */
const tabs = new BroadcastChannel("conversations");

function write(id, change) {
  openStore("readwrite").then((store) => {
    store.transaction.oncomplete = () => tabs.postMessage(id);
    store.transaction.onabort = () => warn(store.transaction.error);
    change(store);
  }, warn);
}

function restore(record) {
  for (const turn of record.turns) if (turn.status === "running") turn.status = "stopped";
  Object.assign(conversations.get(record.id) ?? new Conversation(record.mode, record.id), record);
}

tabs.onmessage = async ({ data: id }) => {
  const record = await result((await openStore()).get(id));
  if (conversations.get(id)?.running) return;
  if (record) restore(record);
  else conversations.delete(id);
  redraw();
};

export const loadConversations = () =>
  openStore()
    .then(async (store) => (await result(store.getAll())).forEach(restore))
    .catch(warn);
