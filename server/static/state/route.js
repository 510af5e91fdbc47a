// The page's one state is the URL's fragment: #sweep?train=sums:final&test=sums:answer.
// The options of other families of views wait in it under a prefix: #sql?q=…&query.train=sums:final.
// A link that was copied also has link.data, the fingerprints of what its author saw. No step from there keeps that.

import { parameters } from "./api.js";
import { redraw } from "./redraw.js";

const LISTS = ["train", "test", "slices"];
/** @type {Map<string, View>} */
export const views = new Map();
const familyOf = (/** @type {string} */ view) => views.get(view)?.family ?? view;

/** @type {(options: Options, test: (name: string) => boolean) => Options} */
export const only = (options, test) => Object.fromEntries(Object.entries(options).filter(([name]) => test(name)));
/** @type {(options: Options, ...names: string[]) => Options} */
export const without = (options, ...names) => only(options, (name) => !names.includes(name));
/** @type {(options: Options) => Options} */
export const given = (options) => only(options, (name) => options[name] != null && options[name].length !== 0);

/** @returns {{view: string, families: Map<string, Options>}} */
function parsed() {
  const [name, ...rest] = location.hash.slice(1).split("?");
  const [view, found, families] = [name || "audit", new URLSearchParams(rest.join("?")), new Map()];
  for (const key of new Set(found.keys())) {
    const [, family = familyOf(view), option] = /^(?:(\w+)\.)?(.*)$/s.exec(key) ?? [];
    const values = found.getAll(key);
    families.set(family, {
      ...families.get(family),
      [option]: LISTS.includes(option) || values[1] ? values : values[0],
    });
  }
  return { view, families };
}

/** The options that a view has, or would open with. @param {string} view */
export const optionsOf = (view) => given(parsed().families.get(familyOf(view)) ?? {});

export function current() {
  const { view } = parsed();
  return { view, options: optionsOf(view) };
}

/** @returns {string[]} */
export const linkedData = () => [parsed().families.get("link")?.data ?? []].flat();

/** A fragment with just these options. @type {(view: string, options: Options) => string} */
export function fragment(view, options) {
  const query = parameters(given(options)).toString().replaceAll("%3A", ":");
  return `#${view}${query && "?"}${query}`;
}

/** A link to a view, with `options` in place of those that its family has now. @type {(view: string, options?: Options) => string} */
export function link(view, options) {
  const { families } = parsed();
  const waiting = [...families]
    .filter(([family]) => family !== familyOf(view) && family !== "link")
    .flatMap(([family, own]) => Object.entries(own).map(([name, value]) => [`${family}.${name}`, value]));
  return fragment(view, { ...(options ?? families.get(familyOf(view))), ...Object.fromEntries(waiting) });
}

/** A link to the present view with some options changed. A null removes one. @param {Options} changes */
export function changed(changes) {
  const { view, options } = current();
  return link(view, { ...options, ...changes });
}

/** Changes options, as a step that Back undoes. @param {Options} changes */
export function go(changes) {
  if (changed(changes) !== changed({})) history.pushState(null, "", changed(changes));
  redraw();
}

/** Changes options without such a step. @param {Options} changes */
export function amend(changes) {
  if (changed(changes) === changed({})) return;
  history.replaceState(null, "", changed(changes));
  redraw();
}
