// A result as a URL, a shell command or Python.

import { fragment } from "../state/route.js";
import { datasetsIn, shortFingerprint } from "../state/slices.js";
import { html } from "../vendor/lit-html.js";
import { button, toast } from "./basics.js";

/** @typedef {{shell?: string, python?: string}} Code */

const server = () => new URL(".", location.href).href.replace(/\/$/, "");
const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?(e-?\d+)?$/;
// These are text even where they look like a number or a truth value.
const TEXT =
  /^(train|test|slice|control|model|dataset|layers|flip|target|color|shape|fit_on|baseline|hold_out|erase.*|.*by|.*where)$/;

export const quoted = (/** @type {string} */ text) =>
  /^[\w@%+=:,./-]+$/.test(text) ? text : `'${`${text}`.replaceAll("'", `'"'"'`)}'`;

/** @type {(name: string, value: Json) => string[]} */
function flags(name, value) {
  const flag = name.replaceAll("_", "-");
  if (TEXT.test(name) || !["true", "false"].includes(`${value}`)) {
    return [value].flat().map((item) => `--${flag} ${quoted(item)}`);
  }
  return [`${value}` === "true" ? `--${flag}` : `--no-${flag}`];
}

/** @type {(name: string, value: Json) => string} */
function literal(name, value) {
  if (Array.isArray(value)) return `[${value.map((item) => literal(name, item)).join(", ")}]`;
  if (TEXT.test(name)) return JSON.stringify(value);
  if (["true", "false"].includes(`${value}`)) return `${value}` === "true" ? "True" : "False";
  return NUMBER.test(value) ? `${value}` : JSON.stringify(value);
}

/** @type {(imports: string, call: string) => string} */
const python = (imports, call) =>
  `import ${imports}\n\nstore = featurestore.open(${JSON.stringify(server())})\nresult = ${call}\nprint(result)`;

/** @type {(operation: string, query: Row) => Code} */
export function queryCode(operation, query) {
  const given = Object.entries(query);
  const options = given.map(([name, value]) => `, ${name}=${literal(name, value)}`).join("");
  return {
    shell: ["featurestore", operation, ...given.flatMap((pair) => flags(...pair)), "--store", quoted(server())].join(
      " ",
    ),
    python: python("analyses, featurestore", `analyses.${operation}(store${options})`),
  };
}

/** @type {(sql: string) => Code} */
export const sqlCode = (sql) => ({
  shell: `featurestore sql --store ${quoted(server())} -- ${quoted(sql)}`,
  python: python("featurestore", `store.sql(${JSON.stringify(sql)})`),
});

/** @type {(id: string) => Code} */
export const replayCode = (id) => ({
  shell: `featurestore replay ${quoted(id)} --store ${quoted(server())}`,
  python: python("analyses, featurestore", `analyses.replay(store, ${JSON.stringify(id)})`),
});

/** For a command and a method that take no options. @type {(command: string, method: string) => Code} */
export const listingCode = (command, method) => ({
  shell: `featurestore ${command} --store ${quoted(server())}`,
  python: python("featurestore", `store.${method}()`),
});

/** @type {(text: string, what: string) => Promise<unknown>} */
async function copy(text, what) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Browsers keep that interface from plain-HTTP pages on other machines.
    const box = Object.assign(document.createElement("textarea"), { className: "offscreen", value: text });
    document.body.appendChild(box).select();
    const copied = document.execCommand("copy");
    box.remove();
    if (!copied) return prompt(`Copy the ${what}:`, text);
  }
  return toast(`Copied the ${what}`);
}

/** The URL has only these options, and nothing that was typed in other tabs. @type {(view: string, options: Options, code?: Code) => Content} */
export function copyButtons(view, options, { shell, python } = {}) {
  const address = fragment(view, { ...options, "link.data": datasetsIn(options).map(shortFingerprint) });
  return html`<span class="group" role="group" aria-label="Copy as"><span>Copy</span>
    ${button("URL", () => copy(new URL(address, location.href).href, "URL"))}
    ${shell && button("Shell", () => copy(shell, "shell command"))}
    ${python && button("Python", () => copy(python, "Python code"))}</span>`;
}
