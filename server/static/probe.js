// AUC by layer, and the two heat maps.

import { ask } from "./api.js";
import { controls } from "./controls.js";
import { noDatasets } from "./datasets.js";
import { detail } from "./detail.js";
import { button, card, count, empty, fixed, h, interval, warnings } from "./dom.js";
import { figure } from "./figure.js";
import { link, note, without } from "./route.js";
import { copyButtons, questionCode } from "./share.js";
import { distinctSlices } from "./slices.js";
import { csvButton, downloads, table } from "./table.js";
import { Task } from "./task.js";

export const PROBE_VIEWS = {
  sweep: { title: "AUC by layer", operation: "sweep", unused: ["layer", "stride"] },
  layers: { title: "Layer × layer", operation: "matrix", unused: ["layer"], single: true },
  slices: { title: "Slice × slice", operation: "matrix", unused: ["layers", "stride"], fixed: { over: "slices" } },
};
const POINT = ["layer", "test_layer", "train", "test"];
const AT = POINT.map((name) => `at_${name}`);
const given = (options) => Object.fromEntries(Object.entries(options).filter(([, v]) => v != null && v.length !== 0));

// The options that one view hands to another.
export function carried(options, view) {
  const kept = without(options, ...AT, ...PROBE_VIEWS[view].unused);
  if (view === "slices") kept.layer ??= options.at_layer;
  if (PROBE_VIEWS[view].single) return { ...kept, train: kept.train?.slice(0, 1), test: kept.test?.slice(0, 1) };
  return kept;
}

// The options that put a point in the URL.
function address(cell) {
  const at = Object.fromEntries(POINT.map((name) => [`at_${name}`, `${cell[name]}`]));
  return { ...at, at_test_layer: cell.test_layer === cell.layer ? null : at.at_test_layer };
}

function cellTable(cells, inspect) {
  const layer = (cell) => (cell.layer === cell.test_layer ? `${cell.layer}` : `${cell.layer} → ${cell.test_layer}`);
  const columns = [
    ["Layer", layer, true],
    ["Train", (cell) => cell.train],
    ["Test", (cell) => cell.test],
    ["AUC", (cell) => fixed(cell.auc), true],
    ["95% interval", (cell) => interval(cell.ci_low, cell.ci_high), true],
    ["Within folds", (cell) => fixed(cell.auc_within_folds), true],
    ["Protocol", (cell) => cell.protocol],
    ["Test rows", (cell) => count(cell.n_test), true],
    ["", (cell) => button("Inspect", () => inspect(cell))],
  ];
  return h("details.numbers", {}, h("summary", {}, `Table of ${count(cells.length)} AUCs`), table(columns, cells));
}

export function probeView({ datasets: all, schema, view, options, leaving, onoptions }) {
  if (!all.length) return noDatasets();
  const { title, operation, unused, single, fixed: always } = PROBE_VIEWS[view];
  const models = [...new Set(all.map((dataset) => dataset.model))];
  const model = models.find((name) => name === options.model || name.endsWith(`/${options.model}`)) ?? models[0];
  const datasets = all.filter((dataset) => dataset.model === model);
  const layers = [...new Set(datasets.flatMap((dataset) => dataset.layers))].sort((a, b) => a - b);
  const [main, below] = [new Task(leaving), new Task(leaving)];
  let highlight;

  if (models.length > 1) options.model ??= model;
  if (view === "slices") options.layer ??= `${layers[Math.floor((layers.length * 2) / 3)]}`;
  if (!options.train && !options.test) {
    const richest = datasets.toSorted((a, b) => b.slices.length - a.slices.length)[0];
    const [whole, ...parts] = distinctSlices(richest, datasets);
    const positions = parts.filter((slice) => slice.kind === "position").map((slice) => slice.name);
    const several = positions.length ? positions : datasets.map((dataset) => dataset.dataset);
    options.train = view === "slices" ? several.slice(0, 4) : [(parts.find((s) => s.label === "final") ?? whole).name];
  }
  history.replaceState(null, "", link(view, options));

  function update(changes) {
    options = given({ ...options, ...changes });
    note(view, options);
    onoptions(options);
  }

  function showPoint(reveal) {
    const point = Object.fromEntries(POINT.map((name) => [name, options[`at_${name}`]]));
    if (point.layer == null) return below.show();
    const query = given({ ...without(options, ...AT, "layers", "stride"), ...point });
    below.run("Scoring each example…", async (signal, onprogress) => {
      const content = await detail(query, below.element, all, signal, onprogress);
      if (reveal) setTimeout(() => below.element.querySelector(".figures")?.scrollIntoView({ block: "nearest" }));
      return content;
    });
  }

  function inspect(cell) {
    update(address(cell));
    highlight();
    showPoint(true);
  }

  function showFigure() {
    if (!options.train) {
      return main.show(h("div.card", {}, empty("Choose a slice to train on", h("p", {}, "Tick one under Train."))));
    }
    const query = given({ ...always, ...without(options, ...AT) });
    main.run("Fitting probes…", async (signal, onprogress) => {
      const { result, spec } = await ask(operation, query, signal, onprogress);
      const drawn = await figure(spec, view, main.element, signal, {
        isPoint: (datum) => POINT.every((name) => datum[name] != null),
        isPicked: (datum) => Object.entries(address(datum)).every(([name, value]) => options[name] == value),
        onpick: inspect,
      });
      highlight = drawn.highlight;
      return card(
        title,
        [downloads(csvButton(view, result.cells), drawn.buttons), copyButtons(questionCode(operation, query))],
        drawn.element,
        warnings(result.warnings),
        h("p.hint", {}, `Click a ${view === "sweep" ? "point" : "cell"} for its ROC curve and worst examples.`),
        cellTable(result.cells, inspect),
      );
    });
  }

  const own = ["train", "test", "model", "over", "layer", ...unused];
  const form = controls({
    datasets,
    models,
    options,
    single,
    layers: view === "slices" && layers,
    parameters: schema.paths[`/${operation}`].get.parameters.filter(({ name }) => !own.includes(name)),
    changeModel: (name) => (location.hash = link(view, { model: name })),
    change(changes) {
      update({ ...Object.fromEntries(AT.map((name) => [name, null])), ...changes });
      showFigure();
      showPoint();
    },
  });
  onoptions(options);
  showFigure();
  showPoint();
  return h("div.split", {}, form, h("div.stack", {}, main.element, below.element));
}
