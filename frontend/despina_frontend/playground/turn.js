// One turn of a conversation, as it is shown.

import { speaker } from "./audio.js";
import { button, copyButton, element, fill, iconButton } from "./dom.js";
import { kindOf, urlOf } from "./files.js";
import { Markdown } from "./markdown.js";
import { askForKey } from "./settings.js";

const ENDINGS = {
  stopped: "Stopped",
  interrupted: "Interrupted",
  length: "Cut off at the limit of tokens",
};

export const duration = (ms) => (ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`);

export function showFile(file, alt = file.name) {
  const kind = kindOf(file);
  if (kind === "text") return element("span", { className: "document" }, file.name);
  if (kind === "image") return element("img", { src: urlOf(file), alt });
  return element(kind, { src: urlOf(file), controls: true, ariaLabel: alt });
}

function saveLink(file) {
  const label = `Save the ${kindOf(file)}`;
  return element("a", {
    className: "icon save",
    href: urlOf(file),
    download: file.name,
    title: label,
    ariaLabel: label,
  });
}

export class TurnView {
  #parts = {};
  #markdown = new Markdown();
  #thought = element("div");
  #reasoning = element("details", { className: "reasoning" }, element("summary", {}, "Reasoning"), this.#thought);
  #wasThinking = false;

  /** `actions` has `edit(turn)`, `regenerate()`, `answerCalls()`, `togglePlay(turn)` and `reuse(file)`. */
  constructor(turn, actions) {
    Object.assign(this, { turn, actions });
    const part = (className) => (this.#parts[className] = element("div", { className }));
    const isUser = turn.role === "user";
    const body = isUser
      ? [element("div", { className: "bubble" }, part("media"), part("text"))]
      : [this.#reasoning, part("media"), this.#markdown.node, part("calls"), part("ending"), part("stages")];
    const properties = { className: `turn ${turn.role}`, ariaLabel: isUser ? "You" : "The model" };
    this.node = element("article", properties, ...body, part("actions"));
  }

  /** `isIdle` says that no reply is coming, and `canRewrite` that the turns may be replaced. */
  draw({ isLast, isIdle, canRewrite }) {
    const { turn, actions } = this;
    const { media, text, calls, ending, stages } = this.#parts;
    const canRetry = isLast && canRewrite && turn.role === "assistant";
    const isPlaying = speaker.turn === turn && speaker.isPlaying;
    this.node.ariaBusy = String(turn.status === "running");
    fill(media, [turn.files, turn.previews], () => this.#media());
    fill(this.#parts.actions, [turn.status, turn.files, turn.speech, canRetry, canRewrite], () => [
      turn.text && copyButton("Copy", () => turn.text),
      turn.role === "user" && canRewrite && iconButton("edit", "Edit", () => actions.edit(turn)),
      ...(turn.role === "assistant" ? this.#replyActions(canRetry) : []),
    ]);
    if (turn.role === "user") return fill(text, [turn.text], () => [turn.text]);
    this.#parts.actions.querySelector(".play")?.setAttribute("aria-pressed", isPlaying);
    this.#drawReasoning();
    this.#markdown.show(turn.text);
    const callKeys = turn.calls.flatMap((call) => [call.arguments, call.result]);
    fill(calls, [turn.status, isLast, isIdle, ...callKeys], () => this.#calls(isLast, isIdle));
    fill(ending, [turn.status, canRetry], () => this.#ending(canRetry));
    fill(stages, [turn.stages, turn.remarks, turn.status], () => (turn.status === "running" ? [] : this.#stages()));
  }

  #media() {
    const { files, previews = [], role } = this.turn;
    const small = previews.map((file, index) =>
      Object.assign(showFile(file, `Preview ${index + 1}`), { className: "preview" }),
    );
    return [
      ...files.map((file) => showFile(file, role === "user" ? file.name : `The generated ${kindOf(file)}`)),
      ...small,
    ];
  }

  #replyActions(canRetry) {
    const { turn, actions } = this;
    const images = turn.files.filter((file) => kindOf(file) === "image");
    return [
      turn.speech && iconButton("play", "Play", () => actions.togglePlay(turn)),
      ...[...turn.files, turn.speech].filter(Boolean).map(saveLink),
      ...images.map((file) => iconButton("edit", "Edit the image", () => actions.reuse(file))),
      canRetry && turn.status !== "failed" && iconButton("again", "Regenerate", actions.regenerate),
    ];
  }

  /** It is open while the model thinks, and folds when the answer begins. */
  #drawReasoning() {
    const { reasoning, text, calls, status } = this.turn;
    const isThinking = Boolean(reasoning) && !text && !calls.length && status === "running";
    if (isThinking !== this.#wasThinking) this.#reasoning.open = this.#wasThinking = isThinking;
    this.#reasoning.hidden = !reasoning;
    fill(this.#thought, [reasoning], () => [reasoning]);
  }

  #calls(isLast, isIdle) {
    const { calls, status } = this.turn;
    const isOpen = isLast && isIdle && status === "done" && calls.some((call) => call.result === undefined);
    const inputs = calls.map(({ name }) => element("input", { required: true, placeholder: `The result of ${name}` }));
    const outcome = (call, index) => {
      if (isOpen) return Object.assign(inputs[index], { ariaLabel: inputs[index].placeholder });
      if (call.result !== undefined) return element("samp", {}, call.result);
      if (status === "running" || (isLast && status === "done")) return null;
      const note =
        status === "done" ? "Not answered. The model is told so." : "Cut short, and left out of the history.";
      return element("small", {}, note);
    };
    const boxes = calls.map((call, index) => {
      const head = element("div", {}, element("b", {}, call.name), " ", element("code", {}, call.arguments));
      return element("div", { className: "call" }, head, outcome(call, index));
    });
    if (!isOpen) return boxes;
    const onsubmit = (event) => {
      event.preventDefault();
      calls.forEach((call, index) => (call.result = inputs[index].value));
      this.actions.answerCalls();
    };
    return [element("form", { onsubmit }, ...boxes, element("button", {}, "Return"))];
  }

  #ending(canRetry) {
    const { status, error, needsKey } = this.turn;
    if (status !== "failed") return [ENDINGS[status] && element("small", {}, ENDINGS[status])];
    return [
      element("span", { className: "error" }, error),
      canRetry && needsKey && button("Enter the key", askForKey),
      canRetry && button("Try again", this.actions.regenerate),
    ];
  }

  #stages() {
    const { stages = [], remarks = [] } = this.turn;
    if (!stages.length) return [];
    const [bar, legend] = ["bar", "legend"].map((className) => element("div", { className }));
    for (const { name, time_ms } of stages) {
      const [share, label] = [element("span"), element("span", {}, `${name} ${duration(time_ms)}`)];
      share.dataset.stage = label.dataset.stage = name;
      share.style.flexGrow = time_ms + 1;
      bar.append(share);
      legend.append(label);
    }
    legend.append(...remarks.filter(Boolean).map((remark) => element("span", {}, remark)));
    return [bar, legend];
  }
}
