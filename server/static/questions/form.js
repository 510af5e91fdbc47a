// The form beside the figures. Its options come from the API's schema, so each is defined once.

import { choice, count, field, textInput, when } from "../parts/basics.js";
import { current, go, link, only } from "../state/route.js";
import { distinctSlices, sharedLayers, slicesOf } from "../state/slices.js";
import { datasetsOf, findModel, modelName, models, parametersOf } from "../state/store.js";
import { live } from "../vendor/directives/live.js";
import { html, noChange } from "../vendor/lit-html.js";
import { isOfPoint, settingsOf } from "./question.js";

const ELSEWHERE = ["train", "test", "slice", "slices", "model", "over", "layer"];
const MAIN = ["target", "color", "shape"];
const FIRST = ["layers", "stride"];
const SQL = /where$|by$|^erase$/;
const COLUMNS = /^(target|erase|color|shape|by|group_by)$/;

/** @typedef {"train" | "test" | "slices"} Role */
/** @typedef {{operation: string, query: Options, roles: Partial<Record<Role, string>>, isSingle?: boolean, hasLayer?: boolean, unused?: string[], first?: Content, hint?: string}} Form */

/** Another model or other slices have other points. @param {Options} changes */
function goWithoutPoint(changes) {
  const names = Object.keys(only(current().options, isOfPoint));
  go({ ...Object.fromEntries(names.map((name) => [name, null])), ...changes });
}

/** The datasets that the chosen slices lie in. @param {Options} options */
function chosenDatasets({ model, train = [], test = [], slices = [] }) {
  const names = [...train, ...test, ...slices].flatMap((name) => name.split(",")).map((name) => name.trim());
  return datasetsOf(model).filter((own) =>
    slicesOf(own).some((slice) => names.some((name) => slice.names.includes(name))),
  );
}

/** The layers that they all hold. @param {Options} options */
export function layersOf(options) {
  const [chosen, all] = [chosenDatasets(options), datasetsOf(options.model)];
  return sharedLayers(chosen.length ? chosen : all.slice(0, 1));
}

/** The layer of the open point, or else one that is two thirds of the way up. @type {(options: Options) => Options} */
export function withLayer(options) {
  const held = layersOf(options).map(String);
  const usual = held.includes(options.at_layer) ? options.at_layer : held[Math.floor((held.length * 2) / 3)];
  // Where the slices share none, any layer makes the server say which they hold.
  return { ...options, layer: options.layer ?? usual ?? (findModel(options.model ?? "") && "0") };
}

/** @type {(options: Options, form: Form) => Content} */
function slicePicker(options, { roles, isSingle }) {
  const shown = /** @type {Role[]} */ (Object.keys(roles));
  const chosen = (/** @type {Role} */ role) => (options[role] ?? []).slice(0, isSingle ? 1 : undefined);
  /** @type {(role: Role, names: string[]) => boolean} */
  const isChosen = (role, names) => chosen(role).some((name) => names.includes(name));

  /** @type {(role: Role, names: string[]) => Content} */
  function box(role, names) {
    const rest = isSingle ? [] : chosen(role).filter((name) => !names.includes(name));
    const toggle = () => goWithoutPoint({ [role]: isChosen(role, names) ? rest : [...rest, names[0]] });
    return html`<label><input type="checkbox" aria-label="${roles[role]} on ${names[0]}"
      .checked=${live(isChosen(role, names))} @change=${toggle} /></label>`;
  }
  /** @type {(names: string[], text: string, remark: string, kind?: string) => Content} */
  const row = (names, text, remark, kind = "") =>
    html`<div class="pick ${kind}"><span>${text} <small>${remark}</small></span>${shown.map((role) => box(role, names))}</div>`;
  const part = (/** @type {Slice} */ slice) => row(slice.names, slice.label, count(slice.n_examples));

  const all = datasetsOf(options.model).map(distinctSlices);
  const groups = all.map(([whole, ...parts]) => {
    const minor = parts.filter((slice) => slice.kind !== "position");
    const isOpen = minor.some((slice) => shown.some((role) => isChosen(role, slice.names)));
    const kinds = [...new Set(minor.map((slice) => `${slice.kind}s`))].join(" and ");
    return html`${row(whole.names, whole.name, count(whole.n_examples), "whole")}
      ${parts.filter((slice) => slice.kind === "position").map(part)}
      ${when(minor.length, html`<details .open=${isOpen || noChange}><summary>${kinds}</summary>${minor.map(part)}</details>`)}`;
  });
  // A union that was written in the URL, or a slice that has left the store.
  const known = all.flat().flatMap((slice) => slice.names);
  const others = [...new Set(shown.flatMap(chosen))].filter((name) => !known.includes(name));
  return html`<div class="picker">
    <div class="pick heading"><span>Slice</span>${shown.map((role) => html`<span>${roles[role]}</span>`)}</div>
    ${groups}${others.map((name) => row([name], name, "from the URL", "whole"))}
  </div>`;
}

/** @type {(parameter: Parameter, options: Options) => Content} */
function option({ name, description, schema }, options) {
  const [usual, value] = [`${schema.default ?? ""}`, options[name]];
  const values = schema.type === "boolean" ? [true, false] : schema.enum;
  // These defaults depend on the data, so a value that is typed is kept even where it is the schema's.
  const own = chosenDatasets(options)[0]?.target;
  const shown = { target: own, color: own?.split(",")[0], C: "1; for numbers cv" }[name] ?? usual;
  const control = values
    ? choice(usual ? values : [["", "default"], ...values], value ?? usual, (text) =>
        go({ [name]: text === usual ? null : text }),
      )
    : textInput(value, shown, (text) => go({ [name]: text }), COLUMNS.test(name) ? "columns" : undefined);
  return html`<div class=${SQL.test(name) ? "wide" : ""}>${field(name, control, description)}</div>`;
}

/** @type {(options: Options, form: Form) => Content} */
export function questionForm(options, form) {
  const { operation, query, hasLayer, unused = [], first, hint } = form;
  const rank = (/** @type {Parameter} */ { name }) => (FIRST.includes(name) ? -1 : SQL.test(name) ? 1 : 0);
  const all = parametersOf(operation).filter(({ name }) => ![...ELSEWHERE, ...unused].includes(name));
  const [main, parameters] = [true, false].map((wanted) => all.filter(({ name }) => MAIN.includes(name) === wanted));
  const columns = new Set([
    "label",
    ...chosenDatasets(options).flatMap((own) => Object.keys(own.fields)),
    "position",
    "step",
    "dataset",
  ]);
  const model = findModel(options.model);

  /** Slices that the other model lacks are unticked. @param {string} name */
  function changeModel(name) {
    const known = datasetsOf(name)
      .flatMap(slicesOf)
      .flatMap((slice) => slice.names);
    const kept = (/** @type {Role} */ role) =>
      options[role]?.filter((own) => own.split(",").every((part) => known.includes(part)));
    goWithoutPoint({ model: name, train: kept("train"), test: kept("test"), slices: kept("slices"), layer: null });
  }
  const menu = choice(
    models().map(modelName),
    model ? modelName(model) : options.model,
    changeModel,
    "not in the store",
  );
  const settings = settingsOf(query);
  const cleared = link(
    current().view,
    only(options, (name) => ELSEWHERE.includes(name)),
  );
  return html`<aside class="card">
    ${models().length > 1 || !model ? field("Model", menu) : html`<p class="model">${modelName(model)}</p>`}
    ${when(
      hasLayer,
      field(
        "Layer",
        choice(layersOf(query), options.layer, (layer) => goWithoutPoint({ layer }), "not stored"),
      ),
    )}
    ${first}${slicePicker(options, form)}
    ${when(hint, html`<p class="hint">${hint}</p>`)}
    ${main.map((own) => option(own, options))}
    <datalist id="columns">${[...columns].map((name) => html`<option value=${name}></option>`)}</datalist>
    <details class="options">
      <summary>Options <small>${settings.join(", ")}</small></summary>
      <div class="fields">${parameters.sort((a, b) => rank(a) - rank(b)).map((own) => option(own, options))}</div>
    </details>
    ${when(settings.length, html`<a class="hint" href=${cleared}>Clear the options</a>`)}
  </aside>`;
}
