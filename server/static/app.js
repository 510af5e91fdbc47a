// Draws the whole page from the URL and the store.

import { button, empty, failure, field, loading, toast } from "./parts/basics.js";
import { layers, slices, sweep } from "./queries/grids.js";
import { projection } from "./queries/projection.js";
import { setToken, token } from "./state/api.js";
import { drawWith, redraw } from "./state/redraw.js";
import { dropUnused, retryInterrupted } from "./state/resources.js";
import { amend, current, link, linkedData, optionsOf, views } from "./state/route.js";
import { isStored } from "./state/slices.js";
import { refresh, store } from "./state/store.js";
import { html, nothing, render } from "./vendor/lit-html.js";
import { audit } from "./views/dataset.js";
import { datasets } from "./views/datasets.js";
import { examples } from "./views/examples.js";
import { past } from "./views/history.js";
import { score } from "./views/score.js";
import { sql } from "./views/sql.js";

const LOOK_EVERY_MS = 3000;
const VIEWS = { audit, datasets, examples, sweep, layers, slices, projection, history: past, sql, score };
for (const [name, view] of Object.entries(VIEWS)) views.set(name, view);
const look = () => refresh().then(retryInterrupted, () => {}); // a failure is drawn from `store.problem`
let drawnVersion = "";

function tokenForm() {
  /** @param {SubmitEvent & {target: HTMLFormElement}} event */
  async function submit(event) {
    event.preventDefault();
    setToken(event.target.token.value.trim());
    await look();
    redraw();
  }
  const why = token()
    ? html`<p class="notice" role="alert">The token that this tab holds is not this server's token.</p>`
    : html`<p>Whoever started it set FEATURESTORE_TOKEN. This tab keeps it until you close it.</p>`;
  const input = html`<input name="token" type="password" required pattern="[ -~]+" autocomplete="off" />`;
  const form = html`<form class="token" @submit=${submit}>${field("Token", input)}<button class="primary">Open</button></form>`;
  return html`<div class="card">${empty("This server needs its token", why, form)}</div>`;
}

/** @param {View | undefined} view */
function content(view) {
  if (store.problem?.status === 401) return tokenForm();
  if (!store.version) return store.problem ? failure(store.problem, look) : loading("Loading…");
  if (!view) {
    return html`<div class="card">${empty("There is no such view", html`<a href="#datasets">See the datasets</a>`)}</div>`;
  }
  amend(view.defaults?.(current().options) ?? {});
  const away = html`<p class="notice away" role="status">
    ${store.problem?.message} The store may have changed since this was drawn. ${button("Look again", look)}</p>`;
  const outdated = html`<p class="notice away" role="status">
    The data has changed since this link was made, so its author may have seen other numbers.</p>`;
  return html`${store.problem ? away : nothing}${linkedData().every(isStored) ? nothing : outdated}${view.draw(current().options)}`;
}

/** A tab opens as it was left, unless that was on other data than the dataset that is open now. @type {(name: string, view: View) => string} */
function tabLink(name, { about, datasetsIn }) {
  const { view, options } = current();
  const [dataset] = views.get(view)?.datasetsIn?.(options) ?? [];
  return link(name, dataset && about && !datasetsIn?.(optionsOf(name)).includes(dataset) ? about(dataset) : undefined);
}

/** @param {string} active */
function tabs(active) {
  const shown = [...views].filter(([name]) => name !== "score" || name === active || store.paths["/score"]);
  return shown.map(
    ([name, view]) =>
      html`<a href=${tabLink(name, view)} aria-current=${name === active ? "page" : nothing}>${view.title}</a>`,
  );
}

drawWith(() => {
  const { view } = current();
  // A result keeps its height while the next one loads, so that nothing moves under the pointer.
  const bodies = [...document.querySelectorAll("div.body")].map((body) => /** @type {HTMLElement} */ (body));
  for (const [body, height] of bodies.map((body) => /** @type {const} */ ([body, body.offsetHeight]))) {
    body.style.setProperty("--height", `${height}px`);
  }
  document.title = `${views.get(view)?.title ?? "Not found"} · Feature store`;
  render(content(views.get(view)), /** @type {HTMLElement} */ (document.querySelector("main")));
  render(tabs(view), /** @type {HTMLElement} */ (document.querySelector("nav")));
  dropUnused();
  if (drawnVersion && drawnVersion !== store.version) toast("The store has changed, and the page has followed it");
  drawnVersion = store.version;
});

addEventListener("hashchange", () => {
  redraw();
  look();
});
document.addEventListener("visibilitychange", () => document.hidden || look());
redraw();
for (;;) {
  if (!document.hidden || !store.version) await look();
  await new Promise((resolve) => setTimeout(resolve, LOOK_EVERY_MS));
}
