// Shows a reply as Markdown, which the server renders. Until it has, or where it cannot, the text is shown plain.

import { apiKey, callForJson } from "./api.js";
import { copyButton, element } from "./dom.js";

const MIN_PAUSE_MS = 60;
/** While a reply grows, rendering takes at most a fifth of the time, and leaves the server's cores to the model. */
const PAUSE_FACTOR = 4;

export class Markdown {
  node = element("div", { className: "text" });
  #wanted = "";
  #shown = "";
  #blocks = [];
  #isWorking = false;
  #refusedKey = null;

  show(text) {
    this.#wanted = text;
    if (!this.#blocks.length && this.node.textContent !== text) this.#showPlain();
    if (this.#refusedKey !== null && this.#refusedKey !== apiKey()) [this.#shown, this.#refusedKey] = ["", null];
    if (!this.#isWorking && this.#shown !== text) this.#work();
  }

  async #work() {
    this.#isWorking = true;
    while (this.#shown !== this.#wanted) {
      const [started, key] = [performance.now(), apiKey()];
      this.#shown = this.#wanted;
      try {
        this.#showHtml((await callForJson("markdown", new Blob([this.#shown]))).html);
      } catch {
        this.#refusedKey = key;
        this.#showPlain();
      }
      const pause = Math.min(2000, Math.max(MIN_PAUSE_MS, PAUSE_FACTOR * (performance.now() - started)));
      await new Promise((resolve) => setTimeout(resolve, this.#blocks.length > 1 ? pause : MIN_PAUSE_MS));
    }
    this.#isWorking = false;
  }

  #showPlain() {
    this.#blocks = [];
    this.node.classList.remove("markdown");
    this.node.textContent = this.#wanted;
  }

  /** The page's only use of markup. Leading blocks that are unchanged stay, with any selection in them. */
  #showHtml(html) {
    const blocks = [...element("template", { innerHTML: html }).content.children];
    if (!this.#blocks.length) this.node.replaceChildren();
    let numKept = 0;
    while (this.#blocks[numKept]?.isEqualNode(blocks[numKept] ?? null)) numKept++;
    [...this.node.children].slice(numKept).forEach((block) => block.remove());
    this.node.append(...blocks.slice(numKept).map((block) => block.cloneNode(true)));
    this.node.querySelectorAll(":not(figure) > pre").forEach(addCaption);
    this.node.classList.add("markdown");
    this.#blocks = blocks;
  }
}

function addCaption(pre) {
  const language = pre.firstChild.className.replace("language-", "");
  const caption = element(
    "figcaption",
    {},
    language,
    copyButton("Copy the code", () => pre.textContent),
  );
  const figure = element("figure", {}, caption);
  pre.replaceWith(figure);
  figure.append(pre);
}
