// What every view of datasets shows for an empty store.

import { store } from "../state/store.js";
import { html } from "../vendor/lit-html.js";
import { empty, when } from "./basics.js";
import { quoted } from "./share.js";

export const noDatasets = () =>
  html`<div class="card">${empty(
    "This store has no datasets yet",
    html`<p>Add one on the machine that has the store's files, and it will appear here:</p>
      <pre>ingest run --dataset capitals --store ${quoted(store.location || "STORE")}</pre>
      ${when(!store.location, html`<p class="hint">STORE is the folder or bucket that this server was started on.</p>`)}`,
  )}</div>`;
