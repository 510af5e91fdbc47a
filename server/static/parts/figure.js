// A Vega-Lite figure from the server. The page changes its size, and decides which point the pointer means.

import { withModelNames } from "../state/store.js";
import { html, render } from "../vendor/lit-html.js";
import { fitted } from "./fitting.js";

const REACH = 30; // pixels from the pointer to the farthest point that it can mean
const RETRY_MS = 3000;
// With `ast`, expressions are interpreted: the page's security policy forbids eval.
const SETTINGS = { actions: false, renderer: "svg", ast: true, tooltip: false };
/** @type {Promise<unknown> | undefined} */
let library;

/** @type {(element: Element, spec: Json) => Promise<Json>} */
async function embed(element, spec) {
  library ??= new Promise((onload, reject) => {
    function onerror() {
      library = undefined;
      reject(new Error("The chart library did not load. Check that the server is still running."));
    }
    document.head.append(Object.assign(document.createElement("script"), { src: "static/vega.js", onload, onerror }));
  });
  await library;
  return vegaEmbed(element, spec, SETTINGS);
}

/** @param {Row} tooltip */
function fields(tooltip) {
  const known = Object.entries(tooltip).filter(([, value]) => !["null", "NaN"].includes(`${value}`));
  return html`<dl>${known.map(([name, value]) => html`<dt>${name}</dt><dd>${withModelNames(`${value}`)}</dd>`)}</dl>`;
}

/** @typedef {{node: Element, item: Json, x: number, y: number, across: number, down: number}} Point */

class VegaFigure extends HTMLElement {
  /** @type {Json} */
  #spec;
  /** @type {Pointing} */
  #pointing = {};
  /** @type {Json} */
  #drawn;
  #width = 0;
  /** Each with its middle in the figure, and for a cell half its size. @type {Point[]} */
  #points = [];
  /** @type {Point | undefined} */
  #meant;
  #resizing = new ResizeObserver(() => Math.abs(this.clientWidth - this.#width) > 8 && this.#draw());
  #tip = Object.assign(document.createElement("div"), { className: "tip", role: "tooltip", hidden: true });

  /** @param {[Json, Pointing]} content */
  set content([spec, pointing]) {
    const isNew = spec !== this.#spec;
    [this.#spec, this.#pointing] = [spec, pointing];
    if (isNew && this.#width) this.#draw();
    else this.#mark();
  }

  connectedCallback() {
    this.#resizing.observe(this);
    document.body.append(this.#tip);
    this.addEventListener("pointermove", this.#point);
    this.addEventListener("pointerdown", this.#point); // a finger does not move first
    this.addEventListener("pointerleave", this.#point);
    this.addEventListener("pointerup", this.#pick);
  }

  #point = (/** @type {PointerEvent} */ event) =>
    this.#hover(event, event.type === "pointerleave" ? undefined : this.#nearest(event));

  /** It opens the very point that the tooltip names. */
  #pick = (/** @type {PointerEvent} */ event) =>
    this.#meant && event.button === 0 && this.#pointing.onpick?.(this.#meant.item.datum);

  disconnectedCallback() {
    this.#resizing.disconnect();
    this.#drawn?.finalize();
    this.#tip.remove();
  }

  async #draw() {
    const [spec, width, canvas] = [this.#spec, this.clientWidth, document.createElement("div")];
    this.#width = width;
    const drawn = await embed(canvas, fitted(spec, Math.max(260, width))).catch((error) => {
      canvas.replaceChildren(error.message);
      canvas.className = "failure";
      if (!library) setTimeout(() => this.isConnected && this.#draw(), RETRY_MS);
    });
    if (spec !== this.#spec || width !== this.#width || !this.isConnected) return drawn?.finalize();
    this.#drawn?.finalize();
    this.#drawn = drawn;
    this.replaceChildren(canvas);
    this.#locate();
    this.#mark();
  }

  #locate() {
    const { left, top } = this.getBoundingClientRect();
    this.#points = [...this.querySelectorAll(":is(.mark-symbol, .mark-rect).role-mark > *")].flatMap((node) => {
      const [item, box] = [/** @type {Json} */ (node).__data__, node.getBoundingClientRect()];
      const [across, down] = item.mark.marktype === "rect" ? [box.width / 2, box.height / 2] : [0, 0];
      const [x, y] = [box.left + box.width / 2 - left, box.top + box.height / 2 - top];
      return item.tooltip ? [{ node, item, x, y, across, down }] : [];
    });
  }

  #mark() {
    for (const { node, item } of this.#points) {
      for (const pair of Object.entries(this.#pointing.classes?.(item.datum) ?? {})) node.classList.toggle(...pair);
    }
  }

  /** @param {PointerEvent} event */
  #nearest(event) {
    const { left, top } = this.getBoundingClientRect();
    const [atX, atY] = [event.clientX - left, event.clientY - top];
    let [nearest, least] = [/** @type {Point | undefined} */ (undefined), REACH];
    for (const point of this.#points) {
      const { x, y, across, down } = point;
      const distance = Math.hypot(Math.max(0, Math.abs(atX - x) - across), Math.max(0, Math.abs(atY - y) - down));
      if (distance < least && !(across && distance > 1)) [nearest, least] = [point, distance];
    }
    return nearest;
  }

  /** @type {(event: PointerEvent, point: Point | undefined) => void} */
  #hover({ clientX: x, clientY: y }, point) {
    // It opens towards the middle of the window, so it is never cut off.
    const [toLeft, upward] = [x > innerWidth / 2, y > innerHeight / 2];
    const translate = `${toLeft ? "calc(-100% - 14px)" : "14px"} ${upward ? "calc(-100% - 14px)" : "14px"}`;
    Object.assign(this.#tip.style, { left: `${x}px`, top: `${y}px`, translate });
    if (point === this.#meant) return;
    this.#meant?.node.classList.remove("meant");
    this.#meant = point;
    this.#tip.hidden = !point;
    this.classList.toggle("pickable", Boolean(point && this.#pointing.onpick));
    if (!point) return;
    point.node.classList.add("meant");
    render(fields(point.item.tooltip), this.#tip);
  }
}
customElements.define("vega-figure", VegaFigure);

/** @type {(spec: Json, pointing?: Pointing) => Content} */
export const figure = (spec, pointing = {}) => spec && html`<vega-figure .content=${[spec, pointing]}></vega-figure>`;
