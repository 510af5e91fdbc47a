// A slice's states in two dimensions.

import { choice, field, textInput, warnings, when } from "../parts/basics.js";
import { figure } from "../parts/figure.js";
import { request } from "../state/api.js";
import { load } from "../state/resources.js";
import { given, go, link, without } from "../state/route.js";
import { datasetsIn, mainSlice, ranges } from "../state/slices.js";
import { findModel, modelName } from "../state/store.js";
import { html } from "../vendor/lit-html.js";
import { layersOf, queryForm, withLayer } from "./form.js";
import { defaults, layout, resultCard } from "./query.js";

/** The layers, and the saved probe whose score is x. @param {Options} options */
function axesFields(options) {
  /** @type {Row[]} */
  const saved = load(["probes"], (signal) => request("probes", { signal })).value ?? [];
  const probes = saved.filter((own) => own.task === "binary" && own.model === findModel(options.model));
  /** @param {string} name */
  const setProbe = (name) =>
    go({ probe: name, layer: `${probes.find((own) => own.name === name)?.layer ?? options.layer}` });
  const axes = [["", "the first principal component"], ...probes.map(({ name }) => [name, `the score of ${name}`])];
  const layers = textInput(options.layer, "", (layer) => go({ layer }));
  return [
    field(`Layers, of ${ranges(layersOf(options))}`, layers, "One layer, or several such as 4,8,16 for a panel each."),
    when(probes.length || options.probe, field("Horizontal axis", choice(axes, options.probe, setProbe))),
  ];
}

/** @type {(answer: Answer, model: string) => Content} */
function picture({ result, spec }, model) {
  /** @param {Row} point */
  function onpick({ dataset, row }) {
    location.hash = link("examples", { model, dataset, slice: "all", where: `row = ${row}` });
  }
  return html`${figure(spec, { onpick })}
    <p class="hint">Point at a mark for its text, and click it for the whole example. Each axis gives its share of the
      variance. Classes that overlap here may still be apart in other directions.</p>${warnings(result.warnings)}`;
}

/** @type {(dataset: Dataset) => Options} */
const about = (dataset) => ({ model: modelName(dataset.model), slices: [mainSlice(dataset).name] });

/** @type {View} */
export const projection = {
  title: "Projection",
  family: "projection",
  about,
  datasetsIn,
  defaults: (options) => withLayer(defaults(options, about)),
  draw(options) {
    const query = given({ slice: options.slices?.join(","), ...without(options, "slices") });
    const form = queryForm(options, {
      ...{ operation: "project", query, roles: { slices: "Draw" }, unused: ["probe"] },
      first: options.model && axesFields(options),
    });
    return layout(options, form, () =>
      resultCard({
        title: `${options.slices?.join(", ")} at layer${/[,-]/.test(query.layer) ? "s" : ""} ${query.layer}`,
        ...{ operation: "project", query, doing: "Finding the components…" },
        rows: (result) => result.points,
        show: (answer) => picture(answer, query.model),
      }),
    );
  },
};
