// What the store holds.

import { card, count, counted, source, versionName } from "../parts/basics.js";
import { csv, downloads, fileName } from "../parts/downloads.js";
import { balance, labelNames } from "../parts/labels.js";
import { noDatasets } from "../parts/no-datasets.js";
import { copyButtons, listingCode } from "../parts/share.js";
import { numberColumn, table } from "../parts/table.js";
import { link } from "../state/route.js";
import { mainSlice, ranges, slicesOf } from "../state/slices.js";
import { modelName, store } from "../state/store.js";
import { html } from "../vendor/lit-html.js";
import { auditOf } from "./dataset.js";

/** @param {Dataset} dataset */
function datasetCard(dataset) {
  const model = modelName(dataset.model);
  const sweep = (/** @type {Slice} */ slice) => link("sweep", { model, train: [slice.name] });
  const isNamesake = (/** @type {Slice} */ slice) =>
    slice.label === dataset.dataset && slice.n_examples === dataset.n_examples;
  const facts = {
    Model: model,
    Layers: ranges(dataset.layers),
    Width: count(dataset.width),
    States: `${dataset.site}, ${dataset.dtype}`,
    Chains: count(dataset.n_chains),
    ...(dataset.target
      ? { Target: `${dataset.target.replaceAll(",", ", ")} (${dataset.task})` }
      : { "Label 1 means": dataset.label_means === "unknown" ? "not stated" : labelNames(dataset)[1] }),
  };
  /** @type {Column<Slice>[]} */
  const labels = [
    numberColumn("Label 1", "n_positive"),
    numberColumn("Label 0", "n_negative"),
    { title: "Balance", show: balance },
  ];
  return card(
    dataset.dataset,
    html`<a class="quiet" href=${link("examples", { model, dataset: dataset.dataset })}>Examples</a>
      <a class="quiet" href=${sweep(mainSlice(dataset))}>Probe by layer</a>
      <a class="primary" href=${link("audit", auditOf(dataset))}>Audit</a>`,
    html`<dl>${Object.entries(facts).map(([name, value]) => html`<dt>${name}</dt><dd>${value}</dd>`)}</dl>`,
    table(
      slicesOf(dataset).filter((slice, i) => i === 0 || !isNamesake(slice)),
      [
        {
          title: "Slice",
          value: (slice) => slice.label,
          show: (slice) => html`<a href=${sweep(slice)} title="Probe it by layer">${slice.label}</a>`,
        },
        numberColumn("Rows", "n_examples"),
        ...(dataset.n_positive + dataset.n_negative ? labels : []),
      ],
    ),
  );
}

/** @param {Dataset[]} all */
const sliceRows = (all) =>
  all.flatMap((own) =>
    slicesOf(own).map(({ name, n_examples, n_positive, n_negative }) => {
      return { dataset: own.dataset, model: modelName(own.model), slice: name, n_examples, n_positive, n_negative };
    }),
  );

/** @type {View} */
export const datasets = {
  title: "Datasets",
  family: "datasets",
  draw() {
    const { datasets: all, version } = store;
    if (!all.length) return noDatasets();
    const total = all.reduce((sum, dataset) => sum + dataset.n_examples, 0);
    return html`<div class="stack">
      <div class="head">
        <div><h1>${counted(all.length, "dataset")}, ${counted(total, "example")}</h1>${source(versionName(version))}</div>
        <div class="actions">
          ${downloads(fileName(["slices"], version), all, (own) => csv(sliceRows(own)))}
          ${copyButtons("datasets", {}, listingCode("ls", "datasets"))}
        </div>
      </div>
      <div class="cards">${all.map(datasetCard)}</div>
    </div>`;
  },
};
