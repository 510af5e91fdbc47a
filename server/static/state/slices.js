// The names by which a dataset's parts are asked for. The page's always include the dataset's: a bare `final` can
// come to mean another dataset as the store changes.

import { datasetsOf, store } from "./store.js";

const SLICE_OPTIONS = ["train", "test", "slices", "at_train", "at_test", "control", "erase_on", "fit_on"];

/** The whole dataset, then its parts. @type {(dataset: Dataset) => Slice[]} */
export function slicesOf(dataset) {
  const { n_examples, n_positive, n_negative, layers, dataset: name } = dataset;
  const whole = { name, label: "all rows", kind: "dataset", layers, n_examples, n_positive, n_negative };
  const parts = dataset.slices
    // A name that repeats means its first kind, and one with a comma would be read as a union.
    .filter((part, i, all) => all.findIndex((other) => other.slice === part.slice) === i && !part.slice.includes(","))
    .map(({ slice, ...part }) => ({ ...part, name: `${name}:${slice}`, label: slice, layers }));
  return [whole, ...parts];
}

/** A name, or a union of names, with each part's dataset where only one has it. @type {(union: string, datasets: Dataset[]) => string} */
function qualified(union, datasets) {
  /** @param {string} name */
  function one(name) {
    const owners = datasets.filter(({ slices }) => slices.some(({ slice }) => slice === name));
    const isPart = !name.includes(":") && !datasets.some(({ dataset }) => dataset === name);
    return isPart && owners.length === 1 ? `${owners[0].dataset}:${name}` : name;
  }
  return union
    .split(",")
    .map((name) => one(name.trim()))
    .join(",");
}

/** The options, with every slice named that way. `among` are the datasets in which to look. @type {(options: Options, among?: string[]) => Options} */
export function withFullNames(options, among = options.dataset?.toString().split(",")) {
  const datasets = datasetsOf(options.model).filter(({ dataset }) => among?.includes(dataset) ?? true);
  /** @type {(value: Json) => Json} */
  const full = (value) => (Array.isArray(value) ? value.map(full) : qualified(value, datasets));
  const named = SLICE_OPTIONS.filter((name) => options[name]).map((name) => [name, full(options[name])]);
  return { ...options, ...Object.fromEntries(named) };
}

/** The datasets that the options' slices lie in, in the order of the slices. @type {(options: Options) => Dataset[]} */
export function datasetsIn({ model, train = [], test = [], slices = [], dataset = [] }) {
  const named = [train, test, slices].flat();
  const names = (named.length ? named : [dataset].flat()).flatMap((union) => union.split(","));
  const wanted = [...new Set(names.map((name) => name.split(":")[0]))];
  return wanted.flatMap((name) => datasetsOf(model).filter((item) => item.dataset === name));
}

export const shortFingerprint = (/** @type {Dataset} */ dataset) => dataset.fingerprint.slice(0, 8);
export const isStored = (/** @type {string} */ short) => store.datasets.map(shortFingerprint).includes(short);

/** Whether it holds the model's own answers. @param {Dataset} dataset */
export const isGenerated = (dataset) => dataset.slices.some(({ slice }) => slice === "response_start");

/** Without the parts that are the whole dataset over again. @param {Dataset} dataset */
export const distinctSlices = (dataset) =>
  slicesOf(dataset).filter((slice, i) => i === 0 || slice.n_examples < dataset.n_examples);

export const hasBothLabels = (/** @type {Counts} */ counts) => counts.n_positive > 0 && counts.n_negative > 0;
/** Whether there is something to predict without naming a target. @param {Dataset} dataset */
export const hasTarget = (dataset) => Boolean(dataset.target) || hasBothLabels(dataset);

/** The most telling first: those with labels, the model's own answers, and those with more parts. @param {Dataset[]} datasets */
export function richestFirst(datasets) {
  const rank = (/** @type {Dataset} */ item) => 2 * Number(hasTarget(item)) + Number(isGenerated(item));
  return datasets.toSorted((a, b) => rank(b) - rank(a) || b.slices.length - a.slices.length);
}

/** The slice that a first query is most likely about. @param {Dataset} dataset */
export function mainSlice(dataset) {
  const slices = distinctSlices(dataset);
  return slices.find((slice) => ["final", "response"].includes(slice.label)) ?? slices[0];
}

/** @param {{layers: number[]}[]} parts */
export const sharedLayers = (parts) =>
  (parts[0]?.layers ?? []).filter((layer) => parts.every((part) => part.layers.includes(layer)));

/** Such as "0–8, 27". @param {number[]} numbers */
export function ranges(numbers) {
  const starts = numbers.filter((number, i) => numbers[i - 1] !== number - 1);
  const ends = numbers.filter((number, i) => numbers[i + 1] !== number + 1);
  return starts.map((start, i) => (start === ends[i] ? start : `${start}–${ends[i]}`)).join(", ");
}
