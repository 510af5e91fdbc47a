// The whole view is in the URL's fragment: #sweep?train=final&test=answer.

import { parameters } from "./api.js";

const LISTS = ["train", "test"];

export function current() {
  const [view, ...rest] = location.hash.slice(1).split("?");
  const given = new URLSearchParams(rest.join("?"));
  const value = (name, all) => (LISTS.includes(name) || all.length > 1 ? all : all[0]);
  const options = Object.fromEntries([...given.keys()].map((name) => [name, value(name, given.getAll(name))]));
  return { view: view || "datasets", options };
}

export function link(view, options = {}) {
  const query = parameters(options).toString().replaceAll("%3A", ":");
  return `#${view}${query && "?"}${query}`;
}

// Changes the address without drawing the view again.
export function note(view, options) {
  if (link(view, options) !== location.hash) history.pushState(null, "", link(view, options));
}

export function without(options, ...names) {
  return Object.fromEntries(Object.entries(options).filter(([name]) => !names.includes(name)));
}
