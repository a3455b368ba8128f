// A sync, or a source's tables: its databases, its first copy, its lag, and whether the copy is consistent.

import { counted, duration, number } from "../format.js";
import { html } from "../html.js";
import { href } from "../location.js";
import { countColumn, LongTable, textColumn } from "../table.js";
import { stateColumns } from "./receivers.js";

const Progress = ({ done, whole }) => html`<span class="progress">
  <progress max=${Math.max(whole, done, 1)} value=${done} /> ${number(done)} of about ${number(whole)} rows
</span>`;

export function CopySummary({ copy: { database, targets, state }, isStale }) {
  const fact = (name, value) => value && html`<div><dt>${name}</dt><dd>${value}</dd></div>`;
  const lag = state?.lag_seconds ?? null;
  const first = state?.rows_in_all === null ? "done" : state && html`<${Progress} done=${state.rows_done} whole=${state.rows_in_all} />`;
  const consistency = state?.consistent
    ? html`<span class=${!isStale && "well"}>yes</span>${state.discarded > 0 && `, but for ${counted(state.discarded, "discarded row")}`}`
    : state?.consistent === false && html`<span class="waiting">no: ${state.inconsistency}</span>`;
  return html`<dl>
    ${fact("Source", html`<code>${database}</code>`)}
    ${fact("Target", targets.map((target) => html`<div><code>${target}</code></div>`))}
    ${fact("First copy", first ?? "starting")}
    ${fact("Lag", lag !== null && (isStale ? "unknown" : lag < 10 ? `${lag.toFixed(1)} s` : duration(lag)))}
    ${fact("Consistent", consistency)}
    ${fact("Capture", state?.capture && `${state.capture}${state.retained_bytes === null ? "" : `, which retains ${number(state.retained_bytes)} bytes`}`)}
  </dl>`;
}

const phaseOf = (row) => (row.is_copied ? (row.queued ? "read" : "done") : row.rows_done ? "copying" : "to do");

const COLUMNS = [
  textColumn("table"),
  textColumn("first copy", phaseOf, (row) =>
    row.rows_in_all ? html`${phaseOf(row)} <${Progress} done=${row.rows_done} whole=${row.rows_in_all} />` : phaseOf(row)),
  ...stateColumns((row) => href("failures", { name: row.name })),
  countColumn("applied", (row) => Math.max(row.applied, row.is_copied && !row.queued ? row.rows_done : 0)),
];

export const Copies = ({ data: { copies }, isStale }) => copies.length === 0 ? html`<section>No source here has tables to copy.</section>` : copies.map((copy) => html`<section key=${copy.source}>
  <h2>Tables of ${copy.source}
    <span class="faint">${number(copy.tables.filter((row) => row.is_copied).length)} of ${number(copy.tables.length)} copied</span></h2>
  <${CopySummary} copy=${copy} isStale=${isStale} />
  <${LongTable} label="Tables" noun="tables" columns=${COLUMNS} rows=${copy.tables} />
</section>`);
