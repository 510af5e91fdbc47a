// Requests to the server. URLs are relative, so the page also works under a proxy's prefix.

const TOKEN = "featurestore-token";
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);
export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN));

export class Problem extends Error {
  constructor({ status, detail }) {
    super(detail);
    this.status = status;
  }
}

export function parameters(options) {
  const pairs = Object.entries(options).flatMap(([name, value]) => [value ?? []].flat().map((item) => [name, item]));
  return new URLSearchParams(pairs);
}

// An integer that a double would round, such as a hash, keeps its digits.
function exact(_, value, context) {
  const rounded = typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source);
  return rounded ? context.source : value;
}

export async function request(path, { method = "GET", query = {}, body, signal, onbusy } = {}) {
  const headers = body ? { "Content-Type": "application/json" } : {};
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN)}`;
  const url = `${path}?${parameters(query)}`;
  for (;;) {
    let response, answer;
    try {
      response = await fetch(url, { method, headers, signal, body: body && JSON.stringify(body) });
      answer = JSON.parse(await response.text(), path === "sql" ? exact : undefined);
    } catch {
      signal?.throwIfAborted();
      throw new Problem({ detail: "The server did not answer. Check that `featurestore serve` is still running." });
    }
    if (response.ok) return answer;
    if (response.status !== 429) throw new Problem(answer);
    onbusy?.();
    await new Promise((resolve) => setTimeout(resolve, 1000 * (response.headers.get("Retry-After") ?? 1)));
  }
}

// A probe question, as a job. Aborting the signal cancels it on the server.
export async function ask(operation, query, signal, onprogress) {
  const onbusy = () => (signal.throwIfAborted(), onprogress({ state: "queued" }));
  // Without the signal: the job's id is needed to cancel it.
  let job = await request("jobs", { method: "POST", body: { operation, query }, onbusy });
  try {
    while (job.state === "queued" || job.state === "running") {
      signal.throwIfAborted();
      onprogress(job);
      job = await request(`jobs/${job.id}`, { query: { wait: 0.5 }, signal });
    }
  } catch (error) {
    if (signal.aborted) request(`jobs/${job.id}`, { method: "DELETE" }).catch(() => {});
    throw error;
  }
  if (job.state !== "done") throw new Problem(job.problem ?? { detail: "It was cancelled on the server." });
  return { result: job.result, spec: await request(`jobs/${job.id}/chart`, { signal }) };
}
