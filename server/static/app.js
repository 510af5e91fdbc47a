// Draws the view that the URL names.

import { hasToken, request, setToken } from "./api.js";
import { datasetsView } from "./datasets.js";
import { empty, failure, field, fill, h, loading } from "./dom.js";
import { carried, PROBE_VIEWS, probeView } from "./probe.js";
import { current, link } from "./route.js";
import { scoreView } from "./score.js";
import { sqlView } from "./sql.js";

const VIEWS = new Map([
  ["datasets", ["Datasets", datasetsView]],
  ...Object.entries(PROBE_VIEWS).map(([name, { title }]) => [name, [title, probeView]]),
  ["sql", ["SQL", sqlView]],
  ["score", ["Score", scoreView]],
]);
const main = document.querySelector("main");
let visit = new AbortController();
let question = {}; // the last probe view's options, which the other probe views start from
let schema;

function drawTabs(active) {
  const names = [...VIEWS.keys()].filter((name) => name !== "score" || schema?.paths["/score"]);
  const tab = (name) => {
    const href = link(name, name in PROBE_VIEWS ? carried(question, name) : {});
    return h("a", { href, "aria-current": name === active && "page" }, VIEWS.get(name)[0]);
  };
  fill(document.querySelector("nav"), names.map(tab));
}

function tokenForm() {
  const input = h("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(input.value.trim());
    draw();
  };
  const why = hasToken()
    ? h("p.notice", { role: "alert" }, "That is not this server's token.")
    : h("p", {}, "Whoever started it set FEATURESTORE_TOKEN. This tab keeps it until you close it.");
  const form = h("form.token", { onsubmit }, field("Token", input), h("button.primary", {}, "Open"));
  return h("div.card", {}, empty("This server needs its token", why, form));
}

async function draw() {
  visit.abort();
  const { signal: leaving } = (visit = new AbortController());
  const { view, options } = current();
  const [title, make] = VIEWS.get(view) ?? [];
  document.title = `${title ?? "Not found"} · Feature store`;
  drawTabs(view);
  fill(main, loading("Loading…"));
  try {
    let datasets;
    [schema, datasets] = await Promise.all([schema ?? request("openapi.json"), request("datasets", { signal: leaving })]);
    leaving.throwIfAborted();
    drawTabs(view);
    const onoptions = (changed) => ((question = changed), drawTabs(view));
    const content = make
      ? await make({ datasets, schema, view, options, leaving, onoptions })
      : h("div.card", {}, empty("There is no such view", h("a", { href: "#datasets" }, "See the datasets")));
    if (!leaving.aborted) fill(main, content);
  } catch (error) {
    if (!leaving.aborted) fill(main, error.status === 401 ? tokenForm() : failure(error, draw));
  }
}

addEventListener("hashchange", draw);
draw();
