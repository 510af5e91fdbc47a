// The names by which a dataset's parts are asked for.

// The whole dataset, then its parts. A name is qualified only where it would be ambiguous.
export function slicesOf(dataset, datasets) {
  const others = datasets.filter((item) => item.model === dataset.model && item !== dataset);
  const taken = new Set(others.flatMap((item) => [item.dataset, ...item.slices.map((part) => part.slice)]));
  taken.add(dataset.dataset);
  const { n_examples, n_positive, n_negative } = dataset;
  const whole = { name: dataset.dataset, label: "all rows", kind: "dataset", n_examples, n_positive, n_negative };
  const parts = dataset.slices
    // A name that repeats means its first kind, and one with a comma would be read as a union.
    .filter((part, i, all) => all.findIndex((other) => other.slice === part.slice) === i && !part.slice.includes(","))
    .map((part) => {
      const qualified = `${dataset.dataset}:${part.slice}`;
      const name = taken.has(part.slice) || part.slice.includes(":") ? qualified : part.slice;
      return { ...part, name, qualified, label: part.slice };
    });
  return [whole, ...parts];
}

// Without the parts that are the whole dataset over again.
export function distinctSlices(dataset, datasets) {
  return slicesOf(dataset, datasets).filter((slice, i) => i === 0 || slice.n_examples < dataset.n_examples);
}

export function ranges(numbers) {
  const starts = numbers.filter((number, i) => numbers[i - 1] !== number - 1);
  const ends = numbers.filter((number, i) => numbers[i + 1] !== number + 1);
  return starts.map((start, i) => (start === ends[i] ? start : `${start}–${ends[i]}`)).join(", ");
}
