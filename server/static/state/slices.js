// The names by which a dataset's parts are asked for.

import { store } from "./store.js";

/** The whole dataset, then its parts. A name is qualified only where it would be ambiguous. @type {(dataset: Dataset) => Slice[]} */
export function slicesOf(dataset) {
  const others = store.datasets.filter((item) => item.model === dataset.model && item !== dataset);
  const taken = new Set(others.flatMap((item) => [item.dataset, ...item.slices.map((part) => part.slice)]));
  taken.add(dataset.dataset);
  const { n_examples, n_positive, n_negative, layers, dataset: name } = dataset;
  const whole = { name, names: [name], label: "all rows", kind: "dataset", layers, n_examples, n_positive, n_negative };
  const parts = dataset.slices
    // A name that repeats means its first kind, and one with a comma would be read as a union.
    .filter((part, i, all) => all.findIndex((other) => other.slice === part.slice) === i && !part.slice.includes(","))
    .map(({ slice, ...part }) => {
      const names = taken.has(slice) || slice.includes(":") ? [`${name}:${slice}`] : [slice, `${name}:${slice}`];
      return { ...part, name: names[0], names, label: slice, layers };
    });
  return [whole, ...parts];
}

/** Without the parts that are the whole dataset over again. @param {Dataset} dataset */
export const distinctSlices = (dataset) =>
  slicesOf(dataset).filter((slice, i) => i === 0 || slice.n_examples < dataset.n_examples);

export const hasBothLabels = (/** @type {Counts} */ counts) => counts.n_positive > 0 && counts.n_negative > 0;
/** Whether there is something to predict without naming a target. @param {Dataset} dataset */
export const hasTarget = (dataset) => Boolean(dataset.target) || hasBothLabels(dataset);

/** The slice that a first question is most likely about. @param {Dataset} dataset */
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
