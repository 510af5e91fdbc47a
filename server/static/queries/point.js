// One point of a chart, which the URL names with at_layer, at_train and so on: its details, controls and worst examples.

import { button, when } from "../parts/basics.js";
import { current, given, go, link, only, without } from "../state/route.js";
import { html } from "../vendor/lit-html.js";
import { controlRows, controls, details } from "./details.js";
import { asked, pairName, resultCard, takes } from "./query.js";
import { worstCard } from "./worst.js";

/** @param {Row} cell */
export const layerName = ({ layer, test_layer }) =>
  `${test_layer ?? layer}` === `${layer}` ? `${layer}` : `${layer} → ${test_layer}`;

/** @type {(cell: Row) => Options} */
export const address = ({ layer, test_layer, train, test }) => ({
  at_layer: `${layer}`,
  at_test_layer: test_layer === layer ? undefined : `${test_layer}`,
  at_train: train,
  at_test: test,
});

/** @param {Row} cell */
export function isInspected(cell) {
  const { options } = current();
  return Object.entries(address(cell)).every(([name, value]) => options[name] === value);
}

/** @param {Row} cell */
export function inspect(cell) {
  go({ ...address(cell), at_interval: null, at_controls: null });
  requestAnimationFrame(() => document.querySelector(".point .head")?.scrollIntoView({ block: "nearest" }));
}

/** The same rows at the same layer, coloured by what the probe predicts. @param {Row} query */
function statesLink({ model, test, layer, test_layer, test_where, target, center }) {
  const color = /^[\w, ]+$/.test(target ?? "") ? target.split(",")[0] : target;
  return link("projection", { model, slices: [test], layer: test_layer ?? layer, where: test_where, color, center });
}

/** `cells` are those of the chart of the query `whole`. A point that is not among them is not shown. @type {(whole: Options, options: Options, cells: Row[]) => Content} */
export function pointCards(whole, options, cells) {
  const { at_layer: layer, at_test_layer: test_layer, at_train: train, at_test: test } = options;
  if (!cells.some((cell) => isInspected(layer === "cv" ? { ...cell, layer, test_layer: layer } : cell))) return [];
  const query = given({
    ...without(whole, "stride", "over", layer === "cv" ? "" : "layers"),
    ...{ layer, test_layer, train, test, interval: options.at_interval ?? whole.interval },
  });
  const place = `${pairName(query)} at ${layer === "cv" ? "a layer chosen inside the folds" : `layer ${layerName(query)}`}`;
  const canControl = layer !== "cv" && !test_layer;
  const actions = [
    when(
      query.interval === "test",
      button("Count the training rows too", () => go({ at_interval: "refit" })),
    ),
    when(
      canControl && !options.at_controls,
      button("Run controls", () => go({ at_controls: "true" })),
    ),
    when(layer !== "cv", html`<a class="quiet" href=${statesLink(query)}>See the states</a>`),
  ];
  const [measured, more] = [{ ...query, metrics: true }, { scores: true }];
  return html`<div class="stack point">
    ${resultCard({
      ...{ title: place, operation: "evaluate", query: measured, more, doing: "Scoring each example…" },
      rows: (result) => result.scores,
      show: (answer) => details(answer, actions),
    })}
    ${
      canControl && options.at_controls
        ? resultCard({
            title: `Controls for ${place}`,
            operation: "controls",
            query: only(query, (name) => takes("controls", name)),
            ...{ doing: "Refitting on shuffled labels…", rows: controlRows, show: controls },
          })
        : ""
    }
    ${worstCard(place, query, asked("evaluate", { ...measured, ...more }).value?.result)}
  </div>`;
}
