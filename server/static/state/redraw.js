// Whatever changes the URL, the store or a request's state calls `redraw`, and the whole page is drawn again.

let draw = () => {};
let isDue = false;

export function drawWith(/** @type {() => void} */ given) {
  draw = given;
}

/** It happens before the browser's next event, so that a click never meets an older state than the URL's. */
export function redraw() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    draw();
  });
}
