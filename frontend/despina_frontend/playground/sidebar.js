// The list of past conversations.

import { conversations } from "./conversations.js";
import { byId, element, fill, iconButton } from "./dom.js";

function entry(conversation, isOpen) {
  const { id, title } = conversation;
  const rename = () => {
    conversation.name = prompt("Name this conversation", title)?.trim() ?? conversation.name;
    conversation.save();
  };
  const remove = () => confirm(`Delete "${title}"?`) && conversation.delete();
  const link = element("a", { href: `#${id}`, title, ariaCurrent: isOpen ? "page" : null }, title);
  return element("li", {}, link, iconButton("edit", "Rename", rename), iconButton("delete", "Delete", remove));
}

export function drawSidebar(open) {
  const sought = byId("search").value.trim().toLowerCase();
  const matches = ({ title, turns }) =>
    [title, ...turns.map(({ text }) => text)].join("\n").toLowerCase().includes(sought);
  const shown = [...conversations.values()]
    .filter((each) => each.mode === open.mode && each.turns.length && (!sought || matches(each)))
    .sort((one, other) => other.updated - one.updated);
  const keys = [open, ...shown.flatMap((each) => [each, each.title])];
  fill(byId("conversations"), keys, () => shown.map((each) => entry(each, each === open)));
}
