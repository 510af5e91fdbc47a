// Building blocks. Text only ever enters the page as text nodes, so a dataset cannot add markup.

export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  if (classes.length) element.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

export const button = (text, onclick, kind = "quiet") => h(`button.${kind}`, { type: "button", onclick }, text);
export const count = (number) => number.toLocaleString("en-US");
export const fixed = (number) => (number == null ? "" : number.toFixed(3));
export const interval = (low, high) => (low == null ? "" : `${fixed(low)} to ${fixed(high)}`);

export function field(label, control, hint) {
  return h("label.field", { title: hint }, h("span", {}, label), control);
}

export function choice(values, chosen, onchange) {
  const options = values.map(String).map((value) => h("option", { value, selected: value === `${chosen}` }, value));
  return h("select", { onchange: (event) => onchange(event.target.value) }, options);
}

export function empty(title, ...text) {
  return h("div.state", {}, h("h2", {}, title), text);
}

export function loading(text, ...more) {
  return h("div.state.loading", { role: "status" }, h("p", {}, text), h("progress"), more);
}

export function failure(error, retry) {
  const again = retry && button("Try again", retry);
  return h("div.failure", { role: "alert" }, h("strong", {}, "That did not work"), h("p", {}, error.message), again);
}

export function warnings(messages) {
  const notes = messages.map((message) => h("p.notice", {}, message));
  return notes.length > 2 ? h("details", {}, h("summary.warned", {}, `${notes.length} warnings`), notes) : notes;
}

export function card(title, actions, ...body) {
  const head = h("div.head", {}, h("h2", {}, title), h("div.actions", {}, actions));
  return h("section.card", {}, head, body);
}

// Offsets count code points, as Python's do; a JavaScript string's indexes do not.
export function marked(text, marks) {
  const points = [...text];
  const parts = [];
  let at = 0;
  for (const { start, end, wrap } of marks.toSorted((a, b) => a.start - b.start)) {
    const from = Math.max(start, at);
    parts.push(points.slice(at, from).join(""));
    at = Math.max(end, from);
    parts.push(wrap(points.slice(from, at).join("")));
  }
  return [...parts, points.slice(at).join("")];
}

let toastTimer;
export function toast(text) {
  const box = fill(document.getElementById("toast"), text);
  box.classList.add("shown");
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => box.classList.remove("shown"), 2000);
}

export function save(name, content) {
  const url = typeof content === "string" ? content : URL.createObjectURL(content);
  h("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
