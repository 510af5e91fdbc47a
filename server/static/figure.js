// A Vega-Lite figure from the server. The page changes only its size.

import { button, h, save } from "./dom.js";

const CARD_PADDING = 34;
const NARROW = 560;
const REACH = 30; // a click this near to a point, in pixels, picks it
let library;

function load() {
  library ??= new Promise((resolve, reject) => {
    const onerror = () => {
      library = null;
      reject(new Error("The chart library did not load. Check that the server is still running."));
    };
    document.head.append(h("script", { src: "static/vega.js", onload: resolve, onerror }));
  });
  return library;
}

function fitted(original, room) {
  const spec = structuredClone(original);
  for (const { legend, scale } of (spec.layer ?? []).map((part) => part.encoding?.color ?? {})) {
    if (!legend?.columns) continue;
    const entry = 40 + 6.5 * Math.max(...scale.domain.map((label) => label.length));
    Object.assign(legend, { columns: Math.max(1, Math.floor((room - 60) / entry)), labelLimit: room - 90 });
  }
  if (spec.hconcat && room < NARROW) {
    const { hconcat, ...rest } = spec;
    return { ...rest, vconcat: hconcat.map((part) => ({ ...part, width: room - 70 })) };
  }
  if (spec.hconcat) {
    spec.hconcat.at(-1).width = Math.min(640, room - spec.hconcat[0].width - 140);
  } else if (spec.width.step) {
    if (room >= NARROW) for (const size of [spec.width, spec.height]) size.step *= 1.4;
  } else if (spec.width === spec.height) {
    spec.width = spec.height = Math.min(440, room - 115);
  } else {
    Object.assign(spec, { width: room, autosize: { type: "fit-x", contains: "padding" } });
  }
  return spec;
}

// `picking` has `isPoint(datum)`, `isPicked(datum)` and `onpick(datum)`, for a figure that can be clicked.
export async function figure(spec, name, container, signal, picking) {
  await load();
  const canvas = h("div");
  const element = h(picking ? "div.figure.clickable" : "div.figure", {}, canvas);
  const room = () => Math.max(260, container.clientWidth - CARD_PADDING);
  const points = () =>
    [...canvas.querySelectorAll(":is(.mark-symbol, .mark-rect).role-mark > *")]
      .map((node) => ({ node, datum: node.__data__.datum }))
      .filter(({ datum }) => picking?.isPoint(datum));
  const highlight = () => points().forEach(({ node, datum }) => node.classList.toggle("picked", picking.isPicked(datum)));
  let drawn, width;

  async function draw() {
    drawn?.finalize();
    // With `ast`, expressions are interpreted: the page's security policy forbids eval.
    drawn = await vegaEmbed(canvas, fitted(spec, (width = room())), { actions: false, renderer: "svg", ast: true });
    highlight();
  }

  function pick({ clientX: x, clientY: y }) {
    const away = points().map(({ node, datum }) => {
      const { left, right, top, bottom } = node.getBoundingClientRect();
      return { datum, distance: Math.hypot(Math.max(left - x, 0, x - right), Math.max(top - y, 0, y - bottom)) };
    });
    const [nearest] = away.sort((a, b) => a.distance - b.distance);
    if (nearest?.distance < REACH) picking.onpick(nearest.datum);
  }

  await draw();
  signal.throwIfAborted();
  const resizing = new ResizeObserver(() => Math.abs(room() - width) > 8 && draw());
  resizing.observe(container);
  signal.addEventListener("abort", () => (resizing.disconnect(), drawn.finalize()));
  element.addEventListener("click", pick);
  const image = (kind) => button(kind.toUpperCase(), async () => save(`${name}.${kind}`, await drawn.view.toImageURL(kind, 2)));
  return { element, highlight, buttons: [image("png"), image("svg")] };
}
