// A saved probe on a text or a conversation.

import { button, card, choice, empty, field, outcome, source, textInput, versionName } from "../parts/basics.js";
import { csv, downloads, fileName } from "../parts/downloads.js";
import { editor, submit, textBox } from "../parts/editor.js";
import { highScoreMeans } from "../parts/labels.js";
import { copyButtons } from "../parts/share.js";
import { turnBoxes, turnsOf } from "../parts/turns.js";
import { request } from "../state/api.js";
import { load } from "../state/resources.js";
import { amend, given, go, without } from "../state/route.js";
import { modelName, store } from "../state/store.js";
import { html } from "../vendor/lit-html.js";
import { readRows, scored, scoredTitle, turnsIn } from "./scored.js";

/** @typedef {import("../parts/editor.js").Boxes} Boxes */
/** @typedef {import("../parts/turns.js").Turn} Turn */

/** @type {(probe: Row) => string} */
const about = ({ layer, model }) => `layer ${layer} of ${modelName(model)}`;

/** @type {(probe: Row) => string} */
function purpose({ task, names, label_means }) {
  if (task === "binary") return highScoreMeans(label_means);
  return `It predicts ${task === "classes" ? `one of ${names.length} classes` : names.join(" and ")}.`;
}

/** @type {(options: Options, text: string | undefined) => Options} */
const bodyOf = ({ probe, read, roles }, text) => given({ probe, text, read, roles });
/** @type {(body: Options, signal: AbortSignal) => Promise<Row>} */
const scoresOf = (body, signal) => request("score", { method: "POST", body, signal });

/** The turns that the server reads in a text, if they get the very scores that it gets. @type {(body: Options, signal: AbortSignal) => Promise<Turn[] | undefined>} */
async function turnsRead(body, signal) {
  const unlessRefused = (/** @type {Row} */ error) => (error.status === 422 ? undefined : Promise.reject(error));
  const asText = await scoresOf(body, signal).catch(unlessRefused);
  // What cannot be scored has no score to keep, and may be the start of a conversation.
  if (!asText) return /^\s*[[{]/.test(body.text) ? undefined : [{ role: "user", content: body.text }];
  const points = [...asText.chains[0].prompt];
  const turns = turnsIn({ ...asText.chains[0], reads: [] }).map(({ name, start, end }) => {
    return { role: name, content: points.slice(start, end).join("") };
  });
  if (!turns.every(({ role }) => role)) return undefined;
  const asTurns = await scoresOf({ ...body, text: JSON.stringify(turns) }, signal).catch(unlessRefused);
  /** @type {(scored: Row | undefined) => string} */
  const reading = (scored) =>
    JSON.stringify(
      scored?.chains.map((/** @type {Row} */ { prompt, reads }) => [
        prompt,
        reads.map((/** @type {Row} */ read) => read.char_end),
      ]),
    );
  return reading(asText) === reading(asTurns) ? turns : undefined;
}

/** @type {Boxes} */
const oneBox = (text, keep) => textBox("Text", text, keep, "Paste a text, or a conversation in JSON");

/** A box for each turn. Showing a text this way never changes it. @type {(options: Options) => Boxes} */
const boxPerTurn = (options) => (text, keep) => {
  const [turns, body] = [turnsOf(text), bodyOf(options, text)];
  if (turns) return turnBoxes(turns, keep);
  const asItIs = html`<p class="notice">As separate turns this would be scored differently, so it stays as it is.
    Empty the box to start a conversation.</p>`;
  return outcome(
    load(["turns", body], (signal) => turnsRead(body, signal)),
    "Finding the turns…",
    (read) => (read ? html`<div class="boxes">${turnBoxes(read, keep)}</div>` : [asItIs, oneBox(text, keep)]),
  );
};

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
  return card(
    options.input ? "Score a conversation" : "Score a text",
    button(options.input ? "Write a text" : "Write a conversation", () =>
      go({ input: options.input ? null : "conversation" }),
    ),
    html`<div class="filters">${field("Probe", menu)}${field("Where to read", line("read"))}
      ${field("Roles to read", line("roles"), "Such as user,assistant")}</div>`,
    editor(options, "text", run, {
      boxes: options.input ? boxPerTurn(options) : oneBox,
      verb: "Score",
      hint: probe && `${purpose(probe)} It reads ${about(probe)}.`,
    }),
  );
}

/** @type {(options: Options, probes: Row[]) => Content} */
function cards(options, probes) {
  if (!options.probe && !probes.length) {
    const how = html`<p>Save one, and it will appear here:</p><pre>featurestore probe fit NAME --train SLICE --layer N --store STORE</pre>`;
    return html`<div class="card">${empty("This store has no saved probes", how)}</div>`;
  }
  // A link that has a text and names no probe is left to its reader.
  if (!options.probe && !options.text) amend({ probe: probes[0].name });
  const probe = probes.find(({ name }) => name === options.probe);
  const body = bodyOf(options, options.text);
  const answer = body.probe && body.text ? load(["score", body], (signal) => scoresOf(body, signal)) : undefined;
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
