// Answers from the server. Each is kept under its whole request and the store's version, and only while a drawing
// asks for it. So no view can show an answer to another query, or one from before the store changed.

import { Problem } from "./api.js";
import { redraw } from "./redraw.js";
import { refresh, store } from "./store.js";

// A query that a new commit does not touch is asked again at once. Until then its job is left running, to be shared.
const HANDOVER_MS = 1000;
/** @type {Map<string, Resource<Json> & {controller: AbortController}>} */
const held = new Map();
const used = new Set();

/**
 * @template T
 * @param {Json[]} about everything that `work` depends on
 * @param {(signal: AbortSignal, report: (progress: Progress) => void) => Promise<T>} work
 * @returns {Resource<T>}
 */
export function load(about, work) {
  const [version, key] = [store.version, JSON.stringify([store.version, about])];
  used.add(key);
  const known = held.get(key);
  if (known) return known;

  const controller = new AbortController();
  /** @param {Partial<Resource<T>>} changes */
  function update(changes) {
    if (controller.signal.aborted) return;
    Object.assign(resource, changes);
    redraw();
  }
  /** @type {Resource<T> & {controller: AbortController}} */
  const resource = {
    state: "running",
    version,
    progress: {},
    controller,
    cancel() {
      update({ state: "cancelled" });
      controller.abort();
    },
    retry() {
      controller.abort();
      if (held.get(key) === resource) held.delete(key);
      redraw();
    },
  };

  async function run() {
    const [outcome] = await Promise.allSettled([work(controller.signal, (progress) => update({ progress }))]);
    if (controller.signal.aborted) return;
    // Commits only follow one another, so with the same version before and after, the answer is from that one.
    if ((await refresh()) !== version) return resource.retry();
    if (outcome.status === "rejected") throw outcome.reason;
    update({ state: "done", value: outcome.value });
  }
  held.set(key, resource);
  run().catch((error) => update({ state: "failed", error }));
  return resource;
}

/** Asks again for whatever failed because the server was away. */
export function retryInterrupted() {
  for (const { error, retry } of [...held.values()]) if (error instanceof Problem && error.isInterruption) retry();
}

/** After a drawing: drops what it did not ask for, and stops that work on the server. */
export function dropUnused() {
  for (const [key, { controller, version }] of held) {
    if (used.has(key)) continue;
    held.delete(key);
    if (version === store.version) controller.abort();
    else setTimeout(() => controller.abort(), HANDOVER_MS);
  }
  used.clear();
}
