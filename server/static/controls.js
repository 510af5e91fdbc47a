// The form beside the figures. Its options come from the API's schema, so each is defined once.

import { choice, count, field, h } from "./dom.js";
import { distinctSlices } from "./slices.js";

const ROLES = ["train", "test"];
const FIRST = ["layers", "stride"];
const SQL = /where|group_by/;

function slicePicker(datasets, options, single, change) {
  const chosen = { train: options.train ?? [], test: options.test ?? [] };
  const namesOf = (slice) => [slice.name, slice.qualified];
  const isChosen = (role, slice) => chosen[role].some((name) => namesOf(slice).includes(name));

  function box(role, slice) {
    const onchange = ({ target }) => {
      const rest = single ? [] : chosen[role].filter((name) => !namesOf(slice).includes(name));
      chosen[role] = target.checked ? [...rest, slice.name] : rest;
      for (const other of single ? target.closest(".picker").querySelectorAll(`[name=${role}]`) : []) {
        other.checked &&= other === target;
      }
      change({ [role]: chosen[role] });
    };
    const label = `${role === "train" ? "Train" : "Test"} on ${slice.name}`;
    const input = h("input", { type: "checkbox", name: role, checked: isChosen(role, slice), "aria-label": label, onchange });
    return h("label", {}, input);
  }

  const row = (slice, name = slice.label) =>
    h(
      slice.kind === "dataset" ? "div.pick.whole" : "div.pick",
      {},
      h("span", { title: slice.name }, name, slice.n_examples && h("small", {}, count(slice.n_examples))),
      ROLES.map((role) => box(role, slice)),
    );

  const all = datasets.map((dataset) => distinctSlices(dataset, datasets));
  const groups = all.map(([whole, ...parts]) => {
    const minor = parts.filter((slice) => slice.kind !== "position");
    const open = minor.some((slice) => ROLES.some((role) => isChosen(role, slice)));
    const kinds = [...new Set(minor.map((slice) => `${slice.kind}s`))].join(" and ");
    return [
      row(whole, whole.name),
      parts.filter((slice) => slice.kind === "position").map((slice) => row(slice)),
      minor.length > 0 && h("details", { open }, h("summary", {}, kinds), minor.map((slice) => row(slice))),
    ];
  });
  // Such as a union, written in the URL.
  const known = all.flat().flatMap(namesOf);
  const others = [...new Set([...chosen.train, ...chosen.test])].filter((name) => !known.includes(name));
  return h(
    "div.picker",
    {},
    h("div.pick.heading", {}, h("span", {}, "Slice"), h("span", {}, "Train"), h("span", {}, "Test")),
    groups,
    others.map((name) => row({ name, label: name, kind: "dataset" })),
  );
}

function option({ name, description, schema }, given, change) {
  const usual = `${schema.default ?? ""}`;
  const set = (value) => change({ [name]: value === usual || value === "" ? null : value });
  const values = schema.type === "boolean" ? [true, false] : schema.enum;
  const onchange = (event) => set(event.target.value.trim());
  const control = values
    ? choice(values, given ?? usual, set)
    : h("input", { value: given, placeholder: usual, spellcheck: "false", autocapitalize: "off", onchange });
  const label = field(name, control, description);
  label.classList.toggle("wide", SQL.test(name));
  return label;
}

export function controls({ datasets, models, options, parameters, single, layers, change, changeModel }) {
  const rank = ({ name }) => (FIRST.includes(name) ? -1 : SQL.test(name) ? 1 : 0);
  const [values, changed] = [{ ...options }, h("small")];
  function summarise(changes) {
    Object.assign(values, changes);
    const set = parameters.filter(({ name }) => values[name] != null);
    changed.textContent = set.map(({ name }) => `${name}=${values[name]}`).join(", ");
  }
  summarise({});
  const inputs = parameters
    .toSorted((a, b) => rank(a) - rank(b))
    .map((parameter) => option(parameter, options[parameter.name], (changes) => (summarise(changes), change(changes))));
  return h(
    "aside.card",
    {},
    models.length > 1
      ? field("Model", choice(models, datasets[0].model, changeModel))
      : h("p.model", {}, datasets[0].model),
    layers && field("Layer", choice(layers, options.layer, (layer) => change({ layer }))),
    slicePicker(datasets, options, single, change),
    h("p.hint", {}, "With no test slice, the train slices are tested, out of fold."),
    h("details.options", {}, h("summary", {}, "Options ", changed), h("div.fields", {}, inputs)),
  );
}
