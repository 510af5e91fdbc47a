// Requests to the server. Their URLs are relative, so the page also works under a proxy's prefix.

const TOKEN = "featurestore-token";
export const token = () => sessionStorage.getItem(TOKEN);
export const setToken = (/** @type {string} */ text) => sessionStorage.setItem(TOKEN, text);

export class Problem extends Error {
  /** @param {{status?: number, detail: string, isInterruption?: boolean}} problem */
  constructor({ status, detail, isInterruption = status === 503 }) {
    super(detail);
    this.status = status;
    /** Whether the server was away, so that the same request may work once it is back. */
    this.isInterruption = isInterruption;
  }
}

/** @param {Row} options */
export function parameters(options) {
  const pairs = Object.entries(options).flatMap(([name, value]) => [value ?? []].flat().map((item) => [name, item]));
  return new URLSearchParams(pairs);
}

/**
 * The answer's JSON, or its file, and its headers. While the server is overloaded, it waits and asks again.
 * @param {string} path
 * @param {{method?: string, query?: Row, body?: Row, signal?: AbortSignal, onbusy?: () => void, isFile?: boolean}} settings
 * @returns {Promise<[Json, Headers]>}
 */
export async function exchange(path, { method = "GET", query = {}, body, signal, onbusy, isFile } = {}) {
  const headers = new Headers(body && { "Content-Type": "application/json" });
  if (token()) headers.set("Authorization", `Bearer ${token()}`);
  for (;;) {
    let response, answer;
    try {
      response = await fetch(`${path}?${parameters(query)}`, { method, headers, signal, body: JSON.stringify(body) });
      answer = await (isFile && response.ok ? response.blob() : response.json());
    } catch {
      signal?.throwIfAborted();
      const cause = response
        ? `The answer was not the server's (status ${response.status}).`
        : "The server did not answer.";
      throw new Problem({
        detail: `${cause} Check that \`featurestore serve\` is still running.`,
        isInterruption: !response || [200, 502, 503].includes(response.status),
      });
    }
    if (response.ok) return [answer, response.headers];
    if (response.status !== 429) throw new Problem(answer);
    onbusy?.();
    const seconds = Number(response.headers.get("Retry-After") ?? 1);
    await new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
  }
}

/** @type {(...given: Parameters<typeof exchange>) => Promise<Json>} */
export const request = async (...given) => (await exchange(...given))[0];

/**
 * A probe query, as a job. Aborting the signal cancels it on the server.
 * @type {(operation: string, query: Row, signal: AbortSignal, report?: (progress: Progress) => void) => Promise<Row>}
 */
export async function finishedJob(operation, query, signal, report) {
  function onbusy() {
    signal.throwIfAborted();
    report?.({ state: "queued" });
  }
  // Without the signal: the job's id is needed to cancel it.
  return followed(await request("jobs", { method: "POST", body: { operation, query }, onbusy }), signal, report);
}

/** A server that restarts forgets its jobs. @param {Problem} error */
function lostJob(error) {
  error.isInterruption ||= error.status === 404;
  throw error;
}

/** The job once it is done. @type {(job: Row, signal: AbortSignal, report?: (progress: Progress) => void) => Promise<Row>} */
export async function followed(job, signal, report) {
  try {
    while (job.state === "queued" || job.state === "running") {
      signal.throwIfAborted();
      report?.(job);
      job = await request(`jobs/${job.id}`, { query: { wait: 0.5 }, signal }).catch(lostJob);
    }
  } catch (error) {
    if (signal.aborted) request(`jobs/${job.id}`, { method: "DELETE" }).catch(() => {});
    throw error;
  }
  if (job.state !== "done") throw new Problem(job.problem ?? { detail: "It was cancelled on the server." });
  return job;
}

/** Its result and chart. @type {(...given: Parameters<typeof finishedJob>) => Promise<Answer>} */
export async function ask(operation, query, signal, report) {
  const { id, result } = await finishedJob(operation, query, signal, report);
  const basis = (/** @type {Row} */ { datasets, inputs }) => JSON.stringify([datasets, inputs]);

  /** The server may have forgotten the job by then, so it is asked for again. @param {string} format */
  async function image(format) {
    const again = await finishedJob(operation, query, signal);
    if (basis(again.result) !== basis(result)) throw new Problem({ detail: "The data has just changed. Try again." });
    return request(`jobs/${again.id}/chart`, { query: { format }, isFile: true });
  }
  return { result, image, spec: await request(`jobs/${id}/chart`, { signal }).catch(lostJob) };
}

/** A result from the history, with its row there. @type {(id: string, signal: AbortSignal) => Promise<PastAnswer>} */
export async function recorded(id, signal) {
  const path = `history/${encodeURIComponent(id)}`;
  const { result, ...row } = await request(path, { signal });
  // The status 409 means a chart of single examples, which are not recorded.
  const spec = await request(`${path}/chart`, { signal }).catch((error) =>
    error.status === 409 ? null : Promise.reject(error),
  );
  return { row, result, spec, image: (format) => request(`${path}/chart`, { query: { format }, isFile: true }) };
}
