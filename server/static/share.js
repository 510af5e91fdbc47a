// The current view as a URL, a shell command or Python.

import { button, h, toast } from "./dom.js";

const server = () => new URL(".", location.href).href.replace(/\/$/, "");
const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?(e-?\d+)?$/;
const TEXT = ["train", "test", "model", "dataset", "layers", "flip", "target", "group_by", "train_where", "test_where"];

export const quoted = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${`${text}`.replaceAll("'", `'"'"'`)}'`);

function flags(name, value) {
  const flag = name.replaceAll("_", "-");
  if (TEXT.includes(name) || !["true", "false"].includes(`${value}`)) {
    return [value].flat().map((item) => `--${flag} ${quoted(item)}`);
  }
  return [`${value}` === "true" ? `--${flag}` : `--no-${flag}`];
}

function literal(name, value) {
  if (Array.isArray(value)) return `[${value.map((item) => literal(name, item)).join(", ")}]`;
  if (TEXT.includes(name)) return JSON.stringify(value);
  return { true: "True", false: "False" }[value] ?? (NUMBER.test(value) ? `${value}` : JSON.stringify(value));
}

const opening = (imports) => `import ${imports}\n\nstore = featurestore.open(${JSON.stringify(server())})\n`;

export function questionCode(operation, query) {
  const given = Object.entries(query).filter(([, value]) => value != null && value.length !== 0);
  const options = given.map(([name, value]) => `, ${name}=${literal(name, value)}`).join("");
  return {
    shell: ["featurestore", operation, ...given.flatMap((pair) => flags(...pair)), "--store", quoted(server())].join(" "),
    python: `${opening("analyses, featurestore")}result = analyses.${operation}(store${options})\nprint(result)`,
  };
}

export const sqlCode = (sql) => ({
  shell: `featurestore sql --store ${quoted(server())} -- ${quoted(sql)}`,
  python: `${opening("featurestore")}result = store.sql(${JSON.stringify(sql)})\nprint(result)`,
});

export const datasetsCode = () => ({
  shell: `featurestore ls --store ${quoted(server())}`,
  python: `${opening("featurestore")}result = store.datasets()\nprint(result)`,
});

async function copy(text, what) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Browsers keep that interface from plain-HTTP pages on other machines.
    const box = document.body.appendChild(h("textarea.offscreen", {}, text));
    box.select();
    const copied = document.execCommand("copy");
    box.remove();
    if (!copied) return prompt(`Copy the ${what}:`, text);
  }
  toast(`Copied the ${what}`);
}

export function copyButtons({ shell, python }) {
  return h(
    "span.group",
    { role: "group", "aria-label": "Copy as" },
    h("span", {}, "Copy"),
    button("URL", () => copy(location.href, "URL")),
    button("Shell", () => copy(shell, "shell command")),
    button("Python", () => copy(python, "Python code")),
  );
}
