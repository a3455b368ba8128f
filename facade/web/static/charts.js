// The rate and the backlog of the last ten minutes.

import { duration, number, rate } from "./format.js";
import { html } from "./html.js";

const [WIDTH, HEIGHT] = [600, 100];
const SHORTEST_SECONDS = 60;

function Chart({ title, points, format, isStale }) {
  const span = Math.max(SHORTEST_SECONDS, points[0]?.[0] ?? 0);
  const peak = Math.max(0, ...points.map(([, value]) => value));
  const line = points.map(([ago, value]) => [WIDTH * (1 - ago / span), HEIGHT * (1 - (0.95 * value) / (peak || 1))]);
  const area = line.length ? [[line[0][0], HEIGHT], ...line, [line.at(-1)[0], HEIGHT]] : [];
  return html`<figure>
    <figcaption>${title} <b>${points.length && !isStale ? format(points.at(-1)[1]) : "–"}</b>
      <span class="faint">peak ${format(peak)}</span></figcaption>
    <svg viewBox="0 0 ${WIDTH} ${HEIGHT}" preserveAspectRatio="none" role="img" aria-label="${title} over ${duration(span)}">
      <polygon points=${area.join(" ")} /><polyline points=${line.join(" ")} />
    </svg>
    <div class="axis faint"><span>${duration(span)} earlier</span><span>${isStale ? "last answer" : "now"}</span></div>
  </figure>`;
}

// Each point of `history` is its age in seconds, the rate and the backlog.
export const Charts = ({ history, isStale }) => html`<div class="charts">
  <${Chart} title="Applied" points=${history.map(([ago, applied]) => [ago, applied])} format=${rate} isStale=${isStale} />
  <${Chart} title="Backlog" points=${history.map(([ago, , backlog]) => [ago, backlog])} format=${number} isStale=${isStale} />
</div>`;
