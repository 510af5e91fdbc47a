// A Vega-Lite figure from the server, fitted to the page.

import { button, h, save } from "./dom.js";

const PADDING = 34; // of the card around it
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

export async function figure(spec, name, container, signal, onpick) {
  await load();
  const element = h(onpick ? "div.figure.clickable" : "div.figure");
  // With `ast`, expressions are interpreted: the page's security policy forbids eval.
  const { view, finalize } = await vegaEmbed(element, spec, { actions: false, renderer: "svg", ast: true });
  signal.addEventListener("abort", finalize);
  view.addEventListener("click", (_, item) => item?.datum && onpick?.(item.datum.datum ?? item.datum));
  const image = (kind) => button(kind.toUpperCase(), async () => save(`${name}.${kind}`, await view.toImageURL(kind, 2)));
  return { element, buttons: [image("png"), image("svg")] };
}
