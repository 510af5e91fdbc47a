// The answer of /score: each token's score on the text, and each chain's verdict.

import { brief, counted, fixed, tiles, warnings, when } from "../parts/basics.js";
import { subjectOf } from "../parts/labels.js";
import { folded, numberColumn, table, textColumn } from "../parts/table.js";
import { legend, mark } from "../parts/text.js";
import { html } from "../vendor/lit-html.js";

const HEAVY = 2; // a token is underlined from this many times an even share of the weight
const two = (/** @type {number} */ number) => number.toFixed(2);

/** One for each read, with its probe and the line that it ends. @type {(found: Row) => Row[]} */
export function readRows({ probe, chains, scores_chains }) {
  return chains.flatMap((/** @type {Row} */ { chain_id, prompt, reads, score }) => {
    const points = [...prompt];
    return reads.map((/** @type {Row} */ read) => {
      const start = read.char_end > 1 ? points.lastIndexOf("\n", read.char_end - 2) + 1 : 0;
      const line = points.slice(start, read.char_end).join("");
      return { probe, chain_id, line, ...read, ...(scores_chains && { chain_score: score }) };
    });
  });
}

/** @param {Row} found */
export function scoredTitle(found) {
  if (found.task !== "binary") return `Predictions of ${found.probe}`;
  if (found.threshold == null) return `Scores of ${found.probe}, which has no threshold for this reading`;
  const [judged, noun] = found.scores_chains ? [found.chains, "chain"] : [readRows(found), "read point"];
  return `${found.probe} flags ${judged.filter((/** @type {Row} */ own) => own.flagged).length} of ${counted(judged.length, noun)}`;
}

/** How a read is marked. Colour is the score's distance from the threshold, as a share of the chain's largest. @type {(reads: Row[], found: Row) => (read: Row, text: string) => Content} */
function marker(reads, { task, threshold, scores_chains }) {
  if (task !== "binary") return (read, text) => mark(text, "", `predicted ${brief(read.predicted)}`);
  if (threshold == null) return (read, text) => mark(text, "", `score ${two(read.score)}`);
  const reach = reads.reduce((most, read) => Math.max(most, Math.abs(read.score - threshold)), 0) || 1;
  return ({ score, weight, so_far, probability, flagged }, text) => {
    const [kind, more] = scores_chains
      ? [weight * reads.length >= HEAVY && "heavy", `weight ${fixed(weight)}, chain so far ${two(so_far)}`]
      : [flagged && "flagged", `probability ${fixed(probability)}`];
    const kinds = ["scored", score > threshold && "above", kind].filter(Boolean).join(" ");
    return mark(text, kinds, `score ${two(score)}, ${more}`, Math.abs(score - threshold) / reach);
  };
}

/** The passages of one role in a row, each stretched over any read that lies in the chat template's own text. @type {(chain: Row) => Row[]} */
export function turnsIn({ passages, reads }) {
  const turns = /** @type {Row[]} */ ([]);
  for (const { role, reasoning, char_start: start, char_end: end } of passages) {
    const [name, last] = [reasoning ? "reasoning" : role, turns.at(-1)];
    if (last && last.name === name) last.end = end;
    else turns.push({ name, start, end, reads: [] });
  }
  if (!turns.length) turns.push({ name: null, start: 0, end: 0, reads: [] });
  for (const read of reads) {
    const turn = turns.findLast(({ start }) => start < read.char_end) ?? turns[0];
    [turn.start, turn.end] = [Math.min(turn.start, read.char_start), Math.max(turn.end, read.char_end)];
    turn.reads.push(read);
  }
  return turns;
}

/** @type {(chain: Row, found: Row) => Content} */
function scoredText(chain, found) {
  const [points, wrap] = [[...chain.prompt], marker(chain.reads, found)];
  const judged = /** @type {Row[]} */ (chain.passages).filter((own) => own.scored);
  /** Text that was not read itself is grey, unless a later read stands for it. @type {(start: number, end: number) => Content[]} */
  function unread(start, end) {
    const edges = judged.flatMap((own) => [own.char_start, own.char_end]).filter((edge) => start < edge && edge < end);
    return [start, ...edges].flatMap((from, i) => {
      const text = points.slice(from, edges[i] ?? end).join("");
      const isJudged = judged.some((own) => own.char_start <= from && from < own.char_end);
      return !text ? [] : isJudged ? text : html`<span class="unscored" title="not scored">${text}</span>`;
    });
  }
  return turnsIn(chain).map(({ name, start, end, reads }) => {
    const parts = [];
    let at = start;
    // Of several tokens that spell one character, the one with the highest score is shown.
    for (const read of /** @type {Row[]} */ (reads).toSorted((a, b) => a.char_end - b.char_end || b.score - a.score)) {
      const from = Math.max(at, read.char_start);
      if (from >= read.char_end) continue;
      parts.push(unread(at, from), wrap(read, points.slice(from, read.char_end).join("")));
      at = read.char_end;
    }
    const text = html`<div class="chain whole">${parts}${unread(at, end)}</div>`;
    return name ? html`<div class="turn"><span>${name}</span>${text}</div>` : text;
  });
}

/** @type {(chain: Row, found: Row) => Content} */
function chainTiles({ score, probability, flagged, predicted }, { task, threshold, label_means, names }) {
  if (score == null) return html`<p class="muted">Nothing in this chain was scored.</p>`;
  if (task === "classes") return tiles([["Predicted", predicted, `with probability ${fixed(probability)}`]]);
  if (task === "number") return tiles([predicted].flat().map((value, i) => [names[i], brief(value), "predicted"]));
  if (threshold == null) return tiles([["Score", two(score), "with no threshold"]]);
  return tiles([
    ["The whole chain is", flagged ? html`<span class="alarm">flagged</span>` : "not flagged", ""],
    ["Score", two(score), `the threshold is ${two(threshold)}`],
    ["Probability", fixed(probability), `of ${subjectOf(label_means)}`],
  ]);
}

/** @type {(found: Row) => Column<Row>[]} */
function columnsOf({ task, scores_chains, label_means, threshold }) {
  const ending = (/** @type {string} */ line) => (line.length > 70 ? `…${[...line].slice(-60).join("")}` : line);
  /** @type {Column<Row>[]} */
  const place = [
    { ...textColumn("Line", "line"), show: (row) => ending(row.line) },
    { title: "Token", show: (row) => html`<code>${JSON.stringify(row.token)}</code>` },
  ];
  if (task !== "binary") {
    const sureness = task === "classes" ? [numberColumn("Probability", "probability", fixed)] : [];
    return [...place, { title: "Predicted", value: (row) => brief(row.predicted) }, ...sureness];
  }
  const score = numberColumn("Score", "score", two);
  if (scores_chains)
    return [...place, score, numberColumn("Weight", "weight", fixed), numberColumn("Chain so far", "so_far", two)];
  if (threshold == null) return [...place, score];
  /** @type {Column<Row>} */
  const flag = { title: "", show: (row) => when(row.flagged, html`<span class="badge label-1">flagged</span>`) };
  return [...place, score, numberColumn(`Probability of ${subjectOf(label_means)}`, "probability", fixed), flag];
}

/** @param {Row} found */
function legendOf({ task, threshold, scores_chains }) {
  const emphasis = scores_chains
    ? html`<mark class="scored heavy">underlined: weighs most in the whole score</mark>`
    : html`<mark class="scored above flagged">flagged</mark>`;
  const marks =
    task === "binary" && threshold != null
      ? [
          html`<mark class="scored above">above the threshold of ${two(threshold)}</mark>`,
          html`<mark class="scored">below it</mark>`,
          emphasis,
        ]
      : [html`<mark>scored</mark>`];
  return legend(...marks, html`<span class="unscored">not scored</span>`, "Point at a mark for its numbers.");
}

/** @param {Row} found */
export function scored(found) {
  const { task, scores_chains } = found;
  const [rows, columns] = [readRows(found), columnsOf(found)];
  const chains = found.chains.map(
    (/** @type {Row} */ chain) =>
      html`<div class="scored-chain">${scores_chains || (task !== "binary" && chain.reads.length === 1) ? chainTiles(chain, found) : ""}${scoredText(chain, found)}</div>`,
  );
  return html`${warnings(found.warnings)}${legendOf(found)}${chains}
    ${scores_chains ? folded(`Table of ${counted(rows.length, "read point")}`, rows, columns) : table(rows, columns)}`;
}
