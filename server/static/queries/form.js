// The form beside the charts. Its options come from the API's schema, so each is defined once.

import { choice, count, field, textInput, when } from "../parts/basics.js";
import { current, go, link, only } from "../state/route.js";
import { datasetsIn, distinctSlices, sharedLayers, slicesOf, withFullNames } from "../state/slices.js";
import { datasetsOf, findModel, modelName, models, parametersOf } from "../state/store.js";
import { live } from "../vendor/directives/live.js";
import { html, noChange } from "../vendor/lit-html.js";
import { isOfPoint, settingsOf } from "./query.js";

const ELSEWHERE = ["train", "test", "slice", "slices", "model", "over", "layer"];
const MAIN = ["target", "color", "shape"];
const FIRST = ["layers", "stride"];
const SQL = /where$|by$|^erase$/;
const COLUMNS = /^(target|erase|color|shape|by|group_by)$/;

/** @typedef {"train" | "test" | "slices"} Role */
/** @typedef {{operation: string, query: Options, roles: Partial<Record<Role, string>>, isSingle?: boolean, hasLayer?: boolean, unused?: string[], first?: Content, hint?: string}} Form */

/** Another query has other points, so the one that is open is closed. @param {Options} changes */
function changeQuery(changes) {
  const names = Object.keys(only(current().options, isOfPoint));
  go({ ...Object.fromEntries(names.map((name) => [name, null])), ...changes });
}

/** The layers that the chosen slices all hold. @param {Options} options */
export function layersOf(options) {
  const [chosen, all] = [datasetsIn(options), datasetsOf(options.model)];
  return sharedLayers(chosen.length ? chosen : all.slice(0, 1));
}

/** The layer of the open point, or else one that is two thirds of the way up. @type {(options: Options) => Options} */
export function withLayer(options) {
  const held = layersOf(options).map(String);
  const usual = held.includes(options.at_layer) ? options.at_layer : held[Math.floor((held.length * 2) / 3)];
  // Where the slices share none, any layer makes the server say which they hold.
  return { ...options, layer: options.layer ?? usual ?? (findModel(options.model ?? "") && "0") };
}

/** @type {(options: Options, form: Pick<Form, "roles" | "isSingle">) => Content} */
export function slicePicker(options, { roles, isSingle }) {
  const shown = /** @type {Role[]} */ (Object.keys(roles));
  const chosen = (/** @type {Role} */ role) => (options[role] ?? []).slice(0, isSingle ? 1 : undefined);

  /** @type {(role: Role, name: string) => Content} */
  function box(role, name) {
    const [isChosen, rest] = [
      chosen(role).includes(name),
      isSingle ? [] : chosen(role).filter((other) => other !== name),
    ];
    const toggle = () => changeQuery({ [role]: isChosen ? rest : [...rest, name] });
    return html`<label><input type="checkbox" aria-label="${roles[role]} on ${name}"
      .checked=${live(isChosen)} @change=${toggle} /></label>`;
  }
  /** @type {(name: string, text: string, remark: string, kind?: string) => Content} */
  const row = (name, text, remark, kind = "") =>
    html`<div class="pick ${kind}"><span>${text} <small>${remark}</small></span>${shown.map((role) => box(role, name))}</div>`;
  const part = (/** @type {Slice} */ slice) => row(slice.name, slice.label, count(slice.n_examples));

  const all = datasetsOf(options.model).map(distinctSlices);
  const groups = all.map(([whole, ...parts]) => {
    const minor = parts.filter((slice) => slice.kind !== "position");
    const isOpen = minor.some((slice) => shown.some((role) => chosen(role).includes(slice.name)));
    const kinds = [...new Set(minor.map((slice) => `${slice.kind}s`))].join(" and ");
    return html`${row(whole.name, whole.name, count(whole.n_examples), "whole")}
      ${parts.filter((slice) => slice.kind === "position").map(part)}
      ${when(minor.length, html`<details .open=${isOpen || noChange}><summary>${kinds}</summary>${minor.map(part)}</details>`)}`;
  });
  // A union that was written in the URL, or a slice that has left the store.
  const known = all.flat().map((slice) => slice.name);
  const others = [...new Set(shown.flatMap(chosen))].filter((name) => !known.includes(name));
  return html`<div class="picker">
    <div class="pick heading"><span>Slice</span>${shown.map((role) => html`<span>${roles[role]}</span>`)}</div>
    ${groups}${others.map((name) => row(name, name, "from the URL", "whole"))}
  </div>`;
}

/** @type {(operation: string, parameter: Parameter, options: Options) => Content} */
function option(operation, { name, description, schema }, options) {
  // An audit's verdict and its transfers have different default probes, so naming either one changes the query.
  const hasOneDefault = !(operation === "audit" && name === "probe");
  const [usual, value] = [hasOneDefault ? `${schema.default ?? ""}` : "", options[name]];
  const values = schema.type === "boolean" ? [true, false] : schema.enum;
  // These defaults depend on the data, so a value that is typed is kept even where it is the schema's.
  const own = datasetsIn(options)[0]?.target;
  const shown = { target: own, color: own?.split(",")[0], C: "1; for numbers cv" }[name] ?? usual;
  const control = values
    ? choice(usual ? values : [["", "default"], ...values], value ?? usual, (text) =>
        changeQuery({ [name]: text === usual ? null : text }),
      )
    : textInput(value, shown, (text) => changeQuery({ [name]: text }), COLUMNS.test(name) ? "columns" : undefined);
  return html`<div class=${SQL.test(name) ? "wide" : ""}>${field(name, control, description)}</div>`;
}

/** A field for each option of the operation that has no other control. @type {(options: Options, form: Pick<Form, "operation" | "query" | "unused">) => Content} */
export function optionFields(options, { operation, query, unused = [] }) {
  const rank = (/** @type {Parameter} */ { name }) => (FIRST.includes(name) ? -1 : SQL.test(name) ? 1 : 0);
  const all = parametersOf(operation).filter(({ name }) => ![...ELSEWHERE, ...unused].includes(name));
  const [main, parameters] = [true, false].map((wanted) => all.filter(({ name }) => MAIN.includes(name) === wanted));
  const fields = datasetsIn(options).flatMap((dataset) => Object.keys(dataset.fields));
  const columns = new Set(["label", ...fields, "position", "step", "dataset"]);
  const settings = settingsOf(query);
  const cleared = link(
    current().view,
    only(options, (name) => ELSEWHERE.includes(name)),
  );
  return html`${main.map((parameter) => option(operation, parameter, options))}
    <datalist id="columns">${[...columns].map((name) => html`<option value=${name}></option>`)}</datalist>
    <details class="options">
      <summary>Options <small>${settings.join(", ")}</small></summary>
      <div class="fields">${parameters.sort((a, b) => rank(a) - rank(b)).map((parameter) => option(operation, parameter, options))}</div>
    </details>
    ${when(settings.length, html`<a class="hint" href=${cleared}>Clear the options</a>`)}`;
}

/** A menu, where there is a choice. Slices that the other model lacks are unticked. @param {Options} options */
export function modelField(options) {
  /** @param {string} name */
  function changeModel(name) {
    const known = datasetsOf(name)
      .flatMap(slicesOf)
      .map((slice) => slice.name);
    const moved = withFullNames({ ...options, model: name });
    const kept = (/** @type {Role} */ role) =>
      moved[role]?.filter((union) => union.split(",").every((part) => known.includes(part)));
    changeQuery({ model: name, train: kept("train"), test: kept("test"), slices: kept("slices"), layer: null });
  }
  const model = findModel(options.model);
  const menu = choice(
    models().map(modelName),
    model ? modelName(model) : options.model,
    changeModel,
    "not in the store",
  );
  return models().length > 1 || !model ? field("Model", menu) : undefined;
}

/** @type {(options: Options, form: Form) => Content} */
export function queryForm(options, form) {
  const { query, hasLayer, first, hint } = form;
  const layers = choice(layersOf(query), options.layer, (layer) => changeQuery({ layer }), "not stored");
  return html`<aside class="card">
    ${modelField(options) ?? html`<p class="model">${options.model}</p>`}
    ${when(hasLayer, field("Layer", layers))}
    ${first}${slicePicker(options, form)}
    ${when(hint, html`<p class="hint">${hint}</p>`)}
    ${optionFields(options, form)}
  </aside>`;
}
