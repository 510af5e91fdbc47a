// A saved probe on a text or a conversation.

import { button, card, choice, empty, field, outcome, source, textInput, versionName } from "../parts/basics.js";
import { csv, downloads, fileName } from "../parts/downloads.js";
import { editor, submit, textBox } from "../parts/editor.js";
import { copyButtons } from "../parts/share.js";
import { plainText, turnBoxes, turnsOf } from "../parts/turns.js";
import { request } from "../state/api.js";
import { load } from "../state/resources.js";
import { amend, current, given, go, without } from "../state/route.js";
import { modelName, store } from "../state/store.js";
import { html } from "../vendor/lit-html.js";
import { readRows, scored, scoredTitle } from "./scored.js";

/** @type {(probe: Row) => string} */
const about = ({ layer, model }) => `layer ${layer} of ${modelName(model)}`;

/** @type {(probe: Row) => string} */
function purpose({ task, names, label_means }) {
  if (task === "binary") return `A high score means ${label_means}.`;
  return `It predicts ${task === "classes" ? `one of ${names.length} classes` : names.join(" and ")}.`;
}

/** Between one box and a box for each turn. What was typed goes along. */
function changeInput() {
  const { input, draft, text = "" } = current().options;
  const typed = draft ?? text;
  const next = input ? plainText(typed) : JSON.stringify(turnsOf(typed));
  go({ input: input ? null : "conversation", draft: next === text ? null : next || " " });
}

/** @type {(options: Options, probes: Row[], probe: Row | undefined, run: () => void) => Content} */
function form(options, probes, probe, run) {
  const menu = choice(
    probes.map(({ name }) => name),
    options.probe,
    (name) => go({ probe: name }),
    "not in the store",
  );
  const line = (/** @type {string} */ name) =>
    textInput(options[name], "as in training", (value) => go({ [name]: value }));
  /** @type {import("../parts/editor.js").Boxes} */
  const oneBox = (text, keep) => textBox("Text", text, keep, "Paste a text, or a conversation in JSON");
  return card(
    options.input ? "Score a conversation" : "Score a text",
    button(options.input ? "Write a text" : "Write a conversation", changeInput),
    html`<div class="filters">${field("Probe", menu)}${field("Where to read", line("read"))}
      ${field("Roles to read", line("roles"), "Such as user,assistant")}</div>`,
    editor(options, "text", run, {
      boxes: options.input ? turnBoxes : oneBox,
      verb: "Score",
      hint: probe && `${purpose(probe)} It reads ${about(probe)}.`,
    }),
  );
}

/** @type {(options: Options, probes: Row[]) => Content} */
function cards(options, probes) {
  if (!options.probe && !probes.length) {
    const how = html`<p>Save one, and it will appear here:</p><pre>featurestore probe fit NAME --train SLICE --layer N</pre>`;
    return html`<div class="card">${empty("This store has no saved probes", how)}</div>`;
  }
  // A link that has a text and names no probe is left to its reader.
  if (!options.probe && !options.text) amend({ probe: probes[0].name });
  const probe = probes.find(({ name }) => name === options.probe);
  const body = given({ probe: options.probe, text: options.text, read: options.read, roles: options.roles });
  const answer =
    body.probe && body.text
      ? load(["score", body], (signal) => request("score", { method: "POST", body, signal }))
      : undefined;
  const run = () => submit("text", answer);
  const settings = ["read", "roles"].map((name) => body[name] && `${name}=${body[name]}`);
  return [
    form(options, probes, probe, run),
    answer &&
      card(
        answer.value ? scoredTitle(answer.value) : `Scores of ${body.probe}`,
        [
          downloads(fileName(["scored", body.probe], [body, answer.version]), answer.value, (own) =>
            csv(readRows(own)),
          ),
          copyButtons("score", without(options, "draft")),
        ],
        source(probe && about(probe), ...settings, versionName(answer.version)),
        outcome(answer, "Running the model. The first text also loads it…", scored, run),
      ),
  ];
}

/** @type {View} */
export const score = {
  title: "Score",
  family: "score",
  draw(options) {
    if (!store.paths["/score"]) {
      const how = html`<p>To score text, start it this way:</p><pre>featurestore serve --with-model</pre>`;
      return html`<div class="card">${empty("This server loads no model", how)}</div>`;
    }
    const probes = load(["probes"], (signal) => request("probes", { signal }));
    return outcome(probes, "Reading the probes…", (found) => html`<div class="stack">${cards(options, found)}</div>`);
  },
};
