// A saved probe on pasted text.

import { request } from "./api.js";
import { card, choice, empty, field, fixed, h, marked, warnings } from "./dom.js";
import { note } from "./route.js";
import { csvButton, downloads, table } from "./table.js";
import { Task } from "./task.js";

function chain({ prompt, reads }) {
  const marks = reads.map((read) => {
    const title = `score ${read.score.toFixed(2)}, probability ${fixed(read.probability)}`;
    const wrap = (text) => h(read.flagged ? "mark.flagged" : "mark.passed", { title }, text);
    return { start: read.char_start, end: read.char_end, wrap };
  });
  return h("pre.chain.whole", {}, marked(prompt, marks));
}

async function scored(body, signal) {
  const found = await request("score", { method: "POST", body, signal });
  const reads = found.chains.flatMap((item) => item.reads);
  const columns = [
    ["Step", (read) => read.step, true],
    ["Token", (read) => h("code", {}, JSON.stringify(read.token))],
    ["Score", (read) => read.score.toFixed(2), true],
    [`Probability of ${found.label_means}`, (read) => fixed(read.probability), true],
    ["", (read) => read.flagged && h("mark.flagged", {}, "flagged")],
  ];
  return card(
    `${reads.filter((read) => read.flagged).length} of ${reads.length} flagged`,
    downloads(csvButton("scored", reads)),
    warnings(found.warnings),
    h("div.sides", {}, h("div", {}, found.chains.map(chain)), table(columns, reads)),
    h("p.hint", {}, `A score above ${found.threshold.toFixed(2)} is flagged.`),
  );
}

export async function scoreView({ options, leaving }) {
  const probes = await request("probes", { signal: leaving });
  if (!probes.length) {
    const how = h("pre", {}, "featurestore probe fit NAME --train SLICE --layer N");
    return h("div.card", {}, empty("This store has no saved probes", h("p", {}, "Save one, then reload:"), how));
  }
  const task = new Task(leaving);
  const about = h("span.hint");
  const describe = (name) => {
    const { layer, model, label_means } = probes.find((probe) => probe.name === name);
    about.textContent = `Layer ${layer} of ${model}. A high score means ${label_means}.`;
  };
  const probe = choice(probes.map(({ name }) => name), options.probe, describe);
  const read = h("input", { value: options.read, placeholder: "as in training", spellcheck: "false" });
  const text = h("textarea.code", { rows: 7, required: true, "aria-label": "Text", placeholder: "Paste a text" });
  text.value = options.text ?? "";
  describe(probe.value);

  function run(event) {
    event?.preventDefault();
    const body = { probe: probe.value, text: text.value, read: read.value.trim() || null };
    note("score", body);
    task.run("Running the model. The first text also loads it…", (signal) => scored(body, signal));
  }
  const fields = h("div.fields", {}, field("Probe", probe), field("Where to read", read));
  const submit = h("div.submit", {}, h("button.primary", {}, "Score"), about);
  if (options.text) run();
  return h("div.stack", {}, card("Score a text", [], h("form", { onsubmit: run }, fields, text, submit)), task.element);
}
