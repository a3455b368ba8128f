import { Charts } from "../charts.js";
import { counted, duration, number } from "../format.js";
import { html } from "../html.js";
import { href } from "../location.js";
import { Findings } from "../parts.js";
import { ageColumn, countColumn, Pager, Table, textColumn } from "../table.js";
import { CopySummary } from "./copies.js";
import { isTroubled, receiverColumns, summaryOf } from "./receivers.js";

const STAGES = ["formation", "sending", "routing", "receiving", "deferral", "processing"];
const MOST_RECEIVERS = 6;

function Causes({ causes }) {
  const unlisted = causes.seen - causes.total;
  return html`<section id="causes">
    <h2>Root causes <span class="faint">${number(causes.seen)}${causes.is_sampled && " in a sample"}</span></h2>
    ${!causes.is_traced && html`<p class="faint">The waiting messages are still being traced.</p>`}
    <${Findings} findings=${causes.items} />
    <${Pager} ...${causes} noun=${unlisted ? "largest" : "causes"} />
    ${unlisted > 0 && html`<p class="faint">Not listed: ${counted(unlisted, "smaller cause")}.</p>`}
  </section>`;
}

function Receivers({ receivers, isStale }) {
  const shown = receivers.toSorted((one, other) => isTroubled(other) - isTroubled(one)).slice(0, MOST_RECEIVERS);
  return html`<section id="receivers">
    <h2>Receivers <span class="faint">${summaryOf(receivers)}</span></h2>
    <${Table} label="Receivers" columns=${receiverColumns(isStale)} rows=${shown} />
    ${receivers.length > shown.length && html`<p><a href=${href("receivers")}>All ${number(receivers.length)} receivers</a></p>`}
  </section>`;
}

const NODE_COLUMNS = [
  textColumn("node", (node) => node.name),
  textColumn("last heard", (node) => (node.silence === null ? "never" : `${duration(node.silence)} ago`)),
  countColumn("unconfirmed", (node) => node.outgoing),
  ageColumn("lag", (node) => node.lag_seconds),
  countColumn("coming", (node) => node.incoming),
];

export const Overview = ({ data, isStale }) => html`
  <div id="problems">${data.problems.map((text) => html`<p class="problem">${text}</p>`)}</div>
  ${data.causes.seen > 0 && html`<${Causes} causes=${data.causes} />`}
  ${data.copies.map((copy) => html`<section key=${copy.source}>
    <h2><a href=${href("copy")}>Copy</a></h2><${CopySummary} copy=${copy} isStale=${isStale} />
  </section>`)}
  <section>
    <h2>Traffic</h2>
    <${Charts} history=${data.history} isStale=${isStale} />
    <ol id="stages" aria-label="Messages that wait for each stage">
      ${STAGES.map((stage) => html`<li><b>${number(data.depths[stage] ?? 0)}</b>${stage}</li>`)}
    </ol>
  </section>
  ${data.receivers.length > 0 && html`<${Receivers} receivers=${data.receivers} isStale=${isStale} />`}
  ${data.nodes.length > 0 && html`<section id="nodes">
    <h2>Other nodes <span class="faint">each has a console of its own</span></h2>
    <${Table} label="Other nodes" columns=${NODE_COLUMNS} rows=${data.nodes} />
  </section>`}`;
