// One part of the page that is filled by a request, with its loading, cancelled and error states.

import { button, empty, failure, fill, h, loading } from "./dom.js";

export class Task {
  #controller = new AbortController();

  constructor(leaving) {
    this.element = h("div.stack");
    leaving.addEventListener("abort", () => this.#controller.abort());
  }

  show(...content) {
    this.#controller.abort();
    fill(this.element, content);
  }

  // `work(signal, onprogress)` gives the content. A newer call abandons an older one.
  async run(doing, work) {
    const again = () => this.run(doing, work);
    const cancel = button("Cancel", () => this.show(h("div.card", {}, empty("Cancelled", button("Run again", again)))));
    const waiting = h("div.card", {}, loading(doing, cancel));
    this.show(waiting);
    const { signal } = (this.#controller = new AbortController());

    const onprogress = ({ state, done, total }) => {
      fill(waiting.querySelector("p"), state === "queued" ? "Waiting for a turn on the server…" : doing);
      if (done) waiting.querySelector("progress").value = done / total;
    };
    try {
      const content = await work(signal, onprogress);
      if (!signal.aborted) fill(this.element, content);
    } catch (error) {
      if (!signal.aborted) fill(this.element, failure(error, again));
    }
  }
}
