// What the page's modules pass to each other, and the parts of the server's answers that they read.

// biome-ignore lint/suspicious/noExplicitAny: for JSON whose shape depends on the query, and for Vega's objects
type Json = any;
type Content = unknown; // whatever a template can hold
type Row = Record<string, Json>;

/** Text from the URL. Only these three are lists, unless a name is repeated. */
interface Options {
  train?: string[];
  test?: string[];
  slices?: string[];
  [name: string]: Json;
}

interface View {
  title: string;
  /** Views of one family share their options. */
  family: string;
  /** What to write into the URL before drawing, so that it says all that is shown. */
  defaults?(options: Options): Options;
  /** For a view of datasets: the options with which it opens on one, and those that its options are about. */
  about?(dataset: Dataset): Options;
  datasetsIn?(options: Options): Dataset[];
  draw(options: Options): Content;
}

interface Counts {
  n_examples: number;
  n_positive: number;
  n_negative: number;
}

interface Dataset extends Counts {
  dataset: string;
  model: string;
  fingerprint: string;
  site: string;
  dtype: string;
  layers: number[];
  width: number;
  n_chains: number;
  label_means: string;
  /** The SQL type of each field of `extra`. */
  fields: Record<string, string>;
  /** What stands for the label, where that is not binary. */
  target: string | null;
  task: string | null;
  slices: (Counts & { slice: string; kind: string })[];
}

interface Slice extends Counts {
  name: string;
  label: string;
  kind: string;
  layers: number[];
}

interface Parameter {
  name: string;
  description: string;
  schema: { type?: string; enum?: string[]; default?: Json };
}

/** A row of `examples`, with its chain's text and prompt where that was asked for. */
interface Example {
  dataset: string;
  row: number;
  chain_id: string;
  step: number | null;
  position: string | null;
  label: number | null;
  token: string | null;
  token_start: number | null;
  token_index: number | null;
  char_start: number | null;
  char_end: number | null;
  extra: string | null;
  text?: string | null;
  prompt?: string | null;
}

interface Progress {
  state?: string;
  done?: number;
  total?: number;
}

interface Resource<T> {
  state: "running" | "done" | "failed" | "cancelled";
  /** The store's version that it is an answer from. */
  version: string;
  progress: Progress;
  value?: T;
  error?: Error;
  cancel(): void;
  retry(): void;
}

interface Answer {
  result: Row;
  /** Null for a past result whose chart needs single examples. */
  spec: Json;
  /** The chart as a file, as Python saves it. */
  image(format: string): Promise<Blob>;
  /** Its row of the history, if it came from there. */
  row?: Row;
}

interface PastAnswer extends Answer {
  row: Row;
}

interface Column<T> {
  title: string;
  /** What it sorts by, and shows if there is no `show`. */
  value?(row: T): Json;
  show?(row: T): Content;
  isNumber?: boolean;
}

interface Mark {
  start: number;
  end: number;
  wrap(text: string): Content;
}

/** How a figure's points answer the pointer. */
interface Pointing {
  classes?(datum: Row): Record<string, boolean>;
  onpick?(datum: Row): void;
}

declare function vegaEmbed(element: Element, spec: Json, options: Row): Promise<Json>;
declare function SwaggerUIBundle(options: Row): Json;
