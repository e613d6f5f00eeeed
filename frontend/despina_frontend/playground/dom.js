// Small helpers for the DOM. `element` takes strings as text, and never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

/** The icons are masks in style.css. */
export const iconButton = (icon, label, onclick) =>
  element("button", { type: "button", className: `icon ${icon}`, title: label, ariaLabel: label, onclick });

export function copyButton(label, getText) {
  const node = iconButton("copy", label, async () => {
    if (!navigator.clipboard) return notify("The browser lets a page copy only on localhost, or over HTTPS.");
    await navigator.clipboard.writeText(getText());
    node.classList.replace("copy", "check");
    setTimeout(() => node.classList.replace("check", "copy"), 1500);
  });
  return node;
}

/** Shows a message above the composer, with buttons that remedy it. An empty one clears it. */
export function notify(message, ...buttons) {
  const dismiss = iconButton("close", "Dismiss", () => notify(""));
  byId("notice").replaceChildren(...(message ? [element("span", {}, message), ...buttons, dismiss] : []));
}

const keysOf = new WeakMap();

/** Builds a node's children again only if one of `keys` has changed, which keeps focus, selection and playback. */
export function fill(node, keys, build) {
  const old = keysOf.get(node);
  if (old?.length === keys.length && old.every((key, index) => key === keys[index])) return;
  keysOf.set(node, keys);
  node.replaceChildren(...build().filter(Boolean));
}

let draw = null;
let isDue = false;

export const onRedraw = (callback) => (draw = callback);

/** Call this after any change of state. The page is drawn from the state, at most once a frame. */
export function redraw() {
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(() => {
    isDue = false;
    draw?.();
  });
}
