// One point of a figure: its ROC curve, its scores, and the examples that it gets most wrong.

import { ask, Problem, request } from "./api.js";
import { card, count, fixed, h, interval, marked, warnings } from "./dom.js";
import { figure } from "./figure.js";
import { copyButtons, questionCode } from "./share.js";
import { csvButton, downloads } from "./table.js";

const WORST = 6;

// The scores with their rows of `examples` and their chains' prompts.
async function withText(scores, result, signal) {
  const pages = [...Map.groupBy(scores, (score) => score.dataset)].map(async ([dataset, own]) => {
    const query = { dataset, model: result.model, rows: own.map((score) => score.row).join(","), text: true };
    const page = await request("examples", { query, signal });
    if (page.fingerprints[dataset] !== result.datasets.find((item) => item.dataset === dataset).fingerprint) {
      throw new Problem({ detail: `${dataset} was replaced just now, so these scores are of its old rows.` });
    }
    return own.map((score, i) => [score, { ...page.rows[i], ...score }]);
  });
  const found = new Map((await Promise.all(pages)).flat());
  return scores.map((score) => found.get(score));
}

// The span is underlined. The token that was read is marked where it lies within the span, and named always.
function chain({ prompt, char_start: start, char_end: end, token }) {
  if (!prompt) return h("p.muted", {}, "No text was stored with this example.");
  if (start == null || end == null) return h("pre.chain", {}, prompt);
  const wrap = (span) => {
    const tail = token?.trim() ? [token, token.trimStart()].find((piece) => span.endsWith(piece)) : null;
    if (!tail || tail === span) return h("mark", {}, span);
    return h("u", {}, span.slice(0, -tail.length), h("mark", {}, tail));
  };
  const box = h("pre.chain", { tabindex: 0 }, marked(prompt, [{ start, end, wrap }]));
  new ResizeObserver((_, observer) => {
    if (!box.isConnected) return;
    box.scrollTop = box.querySelector("mark").offsetTop - box.clientHeight / 2;
    observer.disconnect();
  }).observe(box);
  return box;
}

function example(row) {
  const place = `${row.dataset} row ${row.row}`;
  const token = row.token != null && `token ${JSON.stringify(row.token)}`;
  const about = h("span.muted", {}, [place, token].filter(Boolean).join(" · "));
  const long = /.{45}/.test(row.prompt ?? "");
  return h(long ? "li.long" : "li", {}, h("p", {}, h("strong", {}, `score ${row.score.toFixed(2)}`), about), chain(row));
}

function figures(result) {
  const tile = (name, value, small) => h("div", {}, h("span", {}, name), h("strong", {}, value), h("small", {}, small));
  const { accuracy, average_precision: precision, tpr_at_1pct_fpr: tpr } = result.metrics;
  const estimate = (name, found) => found && tile(name, fixed(found.value), interval(found.ci_low, found.ci_high));
  return h(
    "div.figures",
    {},
    tile("AUC", fixed(result.auc), interval(result.ci_low, result.ci_high)),
    tile("Within folds", fixed(result.auc_within_folds) || "–", result.protocol),
    estimate("Accuracy", accuracy),
    estimate("Average precision", precision),
    estimate("TPR at 1% FPR", tpr),
    tile("Tested", count(result.n_test), `${count(result.n_test_positive)} of label 1`),
  );
}

export async function detail(query, container, datasets, signal, onprogress) {
  const { result, spec } = await ask("auc", { ...query, metrics: true, scores: true }, signal, onprogress);
  const rising = result.scores.toSorted((a, b) => a.score - b.score);
  const positives = rising.filter((row) => row.label === 1).slice(0, WORST);
  const negatives = rising.filter((row) => row.label === 0).reverse();
  const [rows, drawn] = await Promise.all([
    withText([...positives, ...negatives.slice(0, WORST)], result, signal),
    figure(spec, "roc", container, signal),
  ]);

  const tested = datasets.find((item) => item.model === result.model && item.dataset === rows[0].dataset);
  const plain = !query.flip && !query.target && tested && tested.label_means !== "unknown";
  const side = (label, title) =>
    h("div", {}, h("h3", {}, title), h("ol.examples", {}, rows.filter((row) => row.label === label).map(example)));
  const layers = result.layer === result.test_layer ? result.layer : `${result.layer} → ${result.test_layer}`;
  return [
    card(
      `${result.train} → ${result.test} at layer ${layers}`,
      [
        downloads(csvButton("scores", result.scores), drawn.buttons),
        copyButtons(questionCode("auc", { ...query, metrics: true })),
      ],
      figures(result),
      warnings(result.warnings),
      drawn.element,
    ),
    card(
      "Worst-scored examples",
      downloads(csvButton("worst", rows)),
      h(
        "div.sides",
        {},
        side(1, `Label 1${plain ? ` (${tested.label_means})` : ""}, scored lowest`),
        side(0, "Label 0, scored highest"),
      ),
    ),
  ];
}
