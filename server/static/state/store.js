// What the store holds now. It is looked at after every answer, and every few seconds.

import { exchange, Problem, request } from "./api.js";
import { redraw } from "./redraw.js";

export const store = {
  /** The newest commit's number and checksum. Empty until the server has answered. */
  version: "",
  /** @type {Dataset[]} */
  datasets: [],
  /** The routes of the server's OpenAPI schema. @type {Row} */
  paths: {},
  /** The server's version of featurestore. */
  release: "",
  /** Where an empty store is, if the server tells. */
  location: "",
  /** Why the last look failed. @type {Problem | null} */
  problem: null,
};
let [begun, taken] = [0, 0];

/** Gives the version that it saw. */
export async function refresh() {
  const turn = ++begun;
  /** @param {Partial<typeof store>} found */
  function take(found) {
    if (turn < taken) return;
    taken = turn;
    const before = `${store.version} ${store.problem}`;
    Object.assign(store, found);
    if (`${store.version} ${store.problem}` !== before) redraw();
  }
  try {
    // A server that was away may have come back with other routes.
    const known = { paths: store.paths, info: { version: store.release } };
    const schema = store.problem || !store.version ? request("openapi.json") : known;
    const [[datasets, headers], { paths, info }] = await Promise.all([exchange("datasets"), schema]);
    const version = headers.get("X-Store-Version");
    if (!version) throw new Problem({ detail: "A proxy has dropped the header X-Store-Version. Let it through." });
    const location = new URLSearchParams(`at=${headers.get("X-Store-Location") ?? ""}`).get("at") ?? "";
    take({ version, datasets, paths, release: info.version, location, problem: null });
    return version;
  } catch (error) {
    take({ problem: /** @type {Problem} */ (error) });
    throw error;
  }
}

export const models = () => [...new Set(store.datasets.map((dataset) => dataset.model))];

/** As the server reads a model's name: whole, or by an ending that only one has. @param {string} name */
export function findModel(name) {
  const fits = models().filter((model) => model.endsWith(`/${name}`));
  return models().includes(name) ? name : fits.length === 1 ? fits[0] : undefined;
}

/** A model from a folder goes by the shortest ending of its path that tells it from the others. @param {string} model */
export function modelName(model) {
  if (!model.startsWith("/")) return model;
  const endings = model.split("/").map((_, i, parts) => parts.slice(-i - 1).join("/"));
  return endings.find((ending) => findModel(ending) === model) ?? endings[0];
}

/** A message of the server's, with models named as the page names them. @param {string} text */
export function withModelNames(text, known = models()) {
  const longestFirst = known.toSorted((a, b) => b.length - a.length);
  return longestFirst.reduce((rest, model) => rest.replaceAll(model, () => modelName(model)), text);
}

export const datasetsOf = (/** @type {string} */ name) =>
  store.datasets.filter((item) => item.model === findModel(name));

/** @type {(operation: string) => Parameter[]} */
export const parametersOf = (operation) => store.paths[`/${operation}`]?.get?.parameters ?? [];
