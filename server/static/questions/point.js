// One point of a figure, which the URL names with at_layer, at_train and so on: its details, controls and worst examples.

import { button, when } from "../parts/basics.js";
import { current, given, go, link, only, without } from "../state/route.js";
import { html } from "../vendor/lit-html.js";
import { controlRows, controls, details } from "./details.js";
import { asked, pairName, resultCard, takes } from "./question.js";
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

/** Whether the figure of this query has the point. @type {(point: Row, query: Options) => boolean} */
function liesIn({ layer, train, test }, query) {
  const tests = query.test ?? (query.over === "slices" ? query.train : [train]);
  return Boolean(layer && query.train?.includes(train) && tests?.includes(test) && layer === (query.layer ?? layer));
}

/** @type {(whole: Options, options: Options) => Content} */
export function pointCards(whole, options) {
  const { at_layer: layer, at_test_layer: test_layer, at_train: train, at_test: test } = options;
  if (!liesIn({ layer, train, test }, whole)) return [];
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
    when(
      layer !== "cv",
      html`<a href=${link("projection", { model: query.model, slices: [test], layer: test_layer ?? layer })}>See the states</a>`,
    ),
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
