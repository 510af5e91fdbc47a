// The server's figures have sizes for paper. These fit them to the room on the page.

const NARROW = 560;

/** Changes a chart in place. @type {(chart: Json, room: number) => void} */
function resize(chart, room) {
  for (const { legend, scale } of [chart, ...(chart.layer ?? [])].map((part) => part.encoding?.color ?? {})) {
    if (!legend?.columns || !scale?.domain) continue;
    const longest = Math.max(...scale.domain.map((/** @type {Json} */ label) => `${label}`.length));
    legend.columns = Math.max(1, Math.floor((room - 60) / (40 + 6.5 * longest)));
  }
  if (chart.hconcat && room < NARROW) [chart.vconcat, chart.hconcat] = [chart.hconcat, undefined];
  if (chart.vconcat) {
    for (const part of chart.vconcat) resize(part, room);
  } else if (chart.concat) {
    const free = room - 140; // less a legend
    chart.columns = Math.max(
      1,
      Math.min(chart.concat.length === 4 ? 2 : 3, chart.concat.length, Math.floor(free / 280)),
    );
    for (const panel of chart.concat)
      panel.width = panel.height = Math.max(160, Math.min(560, free / chart.columns - 65));
  } else if (chart.hconcat && chart.resolve) {
    chart.hconcat[0].width = Math.min(640, room - chart.hconcat[1].width - 160);
  } else if (chart.hconcat) {
    chart.hconcat.at(-1).width = Math.min(640, room - chart.hconcat[0].width - 140);
  } else if (chart.width?.step) {
    if (room >= NARROW) for (const size of [chart.width, chart.height]) size.step *= 1.4;
  } else if (chart.width === chart.height) {
    chart.width = chart.height = Math.min(Math.max(chart.width, Math.min(440, 2 * chart.width)), room - 115);
  } else {
    chart.width = chart.height?.step ? Math.min(560, Math.max(140, room - 200)) : room - 70;
  }
}

/** Without its title and notes, which the page has as text. @type {(original: Json, room: number) => Json} */
export function fitted(original, room) {
  const { title: _, ...spec } = structuredClone(original);
  resize(spec, room);
  return JSON.parse(JSON.stringify(spec));
}
