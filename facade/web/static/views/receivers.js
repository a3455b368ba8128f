import { pause, resume } from "../acting.js";
import { Charts } from "../charts.js";
import { counted, number, rate } from "../format.js";
import { html } from "../html.js";
import { href } from "../location.js";
import { Badge } from "../parts.js";
import { actionColumn, ageColumn, countColumn, LongTable, textColumn } from "../table.js";

const STOPPED = { halted: "halted", paused: "paused", away: "target away" };
const RARE = ["duplicate", "superseded", "discarded", "lost", "filtered"];

export const isTroubled = (receiver) => Boolean(receiver.stopped.length || receiver.paused_classes || receiver.failed);

function conditionOf(receiver) {
  if (receiver.node) return `on node ${receiver.node}`;
  if (!receiver.is_here) return "removed";
  const words = receiver.stopped.map((reason) => STOPPED[reason]);
  if (receiver.paused_classes) words.push(`${number(receiver.paused_classes)} of ${number(receiver.classes)} classes paused`);
  return words.join(", ") || (receiver.failed ? "has failures" : "working");
}

function Condition({ receiver, isStale }) {
  const kind = isStale || !receiver.is_here ? "faint" : isTroubled(receiver) ? "trouble" : "well";
  return html`<${Badge} kind=${kind}>${conditionOf(receiver)}<//>`;
}

export function summaryOf(receivers) {
  const count = (test, words) => (receivers.some(test) ? [`${number(receivers.filter(test).length)} ${words}`] : []);
  return [
    `${number(receivers.length)} in all`,
    ...Object.entries(STOPPED).flatMap(([reason, word]) => count((each) => each.stopped.includes(reason), word)),
    ...count((each) => each.paused_classes, "partly paused"),
    ...count((each) => each.failed, "with failures"),
    ...count((each) => each.node, "on other nodes"),
  ].join(", ");
}

// Of a receiver on another node, only what is queued for it is known here.
const onlyHere = (column) => ({ ...column, cell: (row) => (row.node ? "–" : column.cell(row)) });

export const stateColumns = (failures) => [
  countColumn("queued"),
  ...[countColumn("waiting"), countColumn("retrying"), countColumn("failed", undefined, failures)].map(onlyHere),
];

export const receiverColumns = (isStale) => [
  textColumn("receiver", (row) => row.name, (row) => html`<a href=${href("receiver", { place: row.name })}>${row.name}</a>`),
  textColumn("condition", conditionOf, (row) => html`<${Condition} receiver=${row} isStale=${isStale} />`),
  textColumn("from", (row) => (row.sources.length > 2 ? counted(row.sources.length, "source") : row.sources.join(", "))),
  ...stateColumns((row) => href("failures", { place: row.name })),
  ageColumn("oldest"),
  onlyHere(countColumn("applied")),
  { name: "rate", kind: "number", value: (row) => row.rate, cell: (row) => (isStale || row.rate === null ? "–" : rate(row.rate)) },
];

// One element for both words, so that it keeps the focus.
const Switch = ({ isPaused, place, name, children }) =>
  html`<button onClick=${() => (isPaused ? resume : pause)(place, name)}>${isPaused ? "Resume" : "Pause"}${children}</button>`;

export function Receivers({ data: { receivers }, isStale }) {
  const isPaused = (row) => row.stopped.includes("paused") || row.paused_classes > 0;
  const action = actionColumn((row) => row.is_here && html`<${Switch} isPaused=${isPaused(row)} place=${row.name} />`);
  return html`<section>
    <h2>Receivers <span class="faint">${summaryOf(receivers)}</span></h2>
    <${LongTable} label="Receivers" noun="receivers" columns=${[...receiverColumns(isStale), action]} rows=${receivers} />
  </section>`;
}

export function Receiver({ data: { receiver, is_paused, classes, history }, isStale }) {
  const place = receiver.name;
  const rows = classes.map((row) => ({ ...row, node: receiver.node }));
  const columns = [
    textColumn("class", (row) => row.name),
    textColumn("paused", (row) => (row.is_paused ? "paused" : ""), (row) => row.is_paused && html`<${Badge} kind="trouble">paused<//>`),
    ...stateColumns((row) => href("failures", { place, name: row.name })),
    ageColumn("oldest"),
    ...["applied", ...RARE.filter((state) => receiver[state])].map((state) => onlyHere(countColumn(state))),
    actionColumn((row) => receiver.is_here && html`<${Switch} isPaused=${row.is_paused} place=${place} name=${row.name} />`),
  ];
  return html`
    <section>
      <h2>${place} <${Condition} receiver=${receiver} isStale=${isStale} />
        ${receiver.is_here && html`<${Switch} isPaused=${is_paused} place=${place}> all<//>`}</h2>
      <p class="faint">From ${receiver.sources.join(", ") || "no source"}${receiver.database && html`, into <code>${receiver.database}</code>`}.
        ${receiver.node && " This node knows only what it has yet to hand over; see that node's console for the rest."}</p>
      ${!receiver.node && html`<${Charts} history=${history} isStale=${isStale} />`}
    </section>
    <section>
      <h2>Classes</h2>
      <${LongTable} label="Classes" noun="classes" columns=${columns} rows=${rows} />
    </section>`;
}
