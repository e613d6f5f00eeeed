// The open conversation's turns. The view follows a growing reply until the reader scrolls up.

import { byId } from "./dom.js";
import { TurnView } from "./turn.js";

const NEAR_END_PX = 24;

const [scroller, list] = [byId("scroller"), byId("turns")];
const views = new WeakMap();
let follows = true;
let lastTop = 0;

export function scrollToEnd() {
  follows = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  byId("latest").hidden = true;
}

function noteScroll() {
  const gap = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  // Content that shrinks also moves the view up, but leaves it at the end.
  if (scroller.scrollTop < lastTop) follows = gap < 2;
  else if (scroller.scrollTop > lastTop && gap < NEAR_END_PX) follows = true;
  lastTop = scroller.scrollTop;
  byId("latest").hidden = follows || gap < NEAR_END_PX;
}

/** The turns from `edited` on are dimmed, since sending will replace them. */
export function drawTurns(turns, actions, { edited, ...state }) {
  const firstDimmed = turns.includes(edited) ? turns.indexOf(edited) : Infinity;
  turns.forEach((turn, index) => {
    if (!views.has(turn)) views.set(turn, new TurnView(turn, actions));
    const view = views.get(turn);
    view.draw({ ...state, isLast: index === turns.length - 1 });
    view.node.classList.toggle("dimmed", index >= firstDimmed);
    if (list.children[index] !== view.node) list.insertBefore(view.node, list.children[index] ?? null);
  });
  [...list.children].slice(turns.length).forEach((node) => node.remove());
}

scroller.onscroll = noteScroll;
byId("latest").onclick = scrollToEnd;
const observer = new ResizeObserver(() => {
  noteScroll();
  if (follows) scrollToEnd();
});
[scroller, list].forEach((node) => observer.observe(node));
