// What the store holds.

import { card, count, empty, h } from "./dom.js";
import { link } from "./route.js";
import { copyButtons, datasetsCode } from "./share.js";
import { ranges, slicesOf } from "./slices.js";
import { csvButton, downloads, table } from "./table.js";

export const noDatasets = () =>
  h(
    "div.card",
    {},
    empty(
      "This store has no datasets yet",
      h("p", {}, "Add one on the machine that has the store's files, then reload this page:"),
      h("pre", {}, "ingest run --dataset capitals"),
    ),
  );

function balance({ n_examples, n_positive, n_negative }) {
  const unlabelled = n_examples - n_positive - n_negative;
  const title = `${count(n_positive)} of label 1, ${count(n_negative)} of label 0, ${count(unlabelled)} unlabelled`;
  const part = (kind, size) => h(`span.${kind}`, { style: `flex-grow: ${size / n_examples}` });
  const parts = [part("positive", n_positive), part("negative", n_negative), part("unlabelled", unlabelled)];
  return h("span.balance", { title, role: "img", "aria-label": title }, parts);
}

function datasetCard(dataset, datasets) {
  const severalModels = new Set(datasets.map((item) => item.model)).size > 1;
  const probe = ({ name }) => link("sweep", { model: severalModels ? dataset.model : null, train: name });
  const isNamesake = (slice) => slice.label === dataset.dataset && slice.n_examples === dataset.n_examples;
  const slices = slicesOf(dataset, datasets).filter((slice, i) => i === 0 || !isNamesake(slice));
  const facts = {
    Model: dataset.model,
    Layers: `${ranges(dataset.layers)}, ${count(dataset.width)} wide`,
    States: `${dataset.site}, ${dataset.dtype}`,
    Chains: count(dataset.n_chains),
    "Label 1 means": dataset.label_means,
  };
  const columns = [
    ["Slice", (slice) => h("a", { href: probe(slice), title: "See its AUC by layer" }, slice.label)],
    ["Rows", (slice) => count(slice.n_examples), true],
    ["Label 1", (slice) => count(slice.n_positive), true],
    ["Label 0", (slice) => count(slice.n_negative), true],
    ["Balance", balance],
  ];
  return card(
    dataset.dataset,
    h("a.primary", { href: probe(slices.find((slice) => slice.label === "final") ?? slices[0]) }, "AUC by layer"),
    h("dl", {}, Object.entries(facts).map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)])),
    table(columns, slices),
  );
}

export function datasetsView({ datasets }) {
  if (!datasets.length) return noDatasets();
  const rows = datasets.flatMap((dataset) =>
    slicesOf(dataset, datasets).map(({ name, n_examples, n_positive, n_negative }) => {
      return { dataset: dataset.dataset, model: dataset.model, slice: name, n_examples, n_positive, n_negative };
    }),
  );
  const total = datasets.reduce((sum, dataset) => sum + dataset.n_examples, 0);
  const title = `${datasets.length} dataset${datasets.length > 1 ? "s" : ""}, ${count(total)} examples`;
  const actions = h("div.actions", {}, downloads(csvButton("slices", rows)), copyButtons(datasetsCode()));
  return h(
    "div.stack",
    {},
    h("div.head", {}, h("h1", {}, title), actions),
    h("div.cards", {}, datasets.map((dataset) => datasetCard(dataset, datasets))),
  );
}
