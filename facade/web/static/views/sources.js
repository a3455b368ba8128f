import { html } from "../html.js";
import { href } from "../location.js";
import { countColumn, LongTable, Table, textColumn } from "../table.js";

const RARE = ["unrouted", "duplicate", "superseded", "discarded"];
const SCHEDULED = [
  textColumn("source"),
  textColumn("class", (row) => row.name),
  textColumn("next due", (row) => row.next_due),
  ...["scheduled", "fired", "cancelled"].map((name) => countColumn(name)),
  countColumn("late cancels", (row) => row.too_late),
];
const CALENDARS = [
  textColumn("calendar", (row) => row.name),
  ...["source", "expression"].map((name) => textColumn(name)),
  textColumn("zone", (row) => row.tz),
  ...["last", "next"].map((name) => textColumn(name)),
];

const Feeds = ({ feeds }) =>
  feeds.map(({ name, error }) => html`<div>${name}${error && html` <span class="failed">is failing: ${error}</span>`}</div>`);

const Later = ({ title, columns, rows }) => rows.length > 0 && html`<section>
  <h2>${title}</h2>
  <${Table} label=${title} columns=${columns} rows=${rows} keyOf=${(row) => JSON.stringify([row.source, row.name])} />
</section>`;

export function Sources({ data: { sources, scheduled, calendars } }) {
  const columns = [
    textColumn("source", (row) => row.name),
    textColumn("feeds", (row) => row.feeds.map((feed) => feed.name).join(" "), (row) => html`<${Feeds} feeds=${row.feeds} />`),
    ...["scheduled", "registered", "retrying"].map((state) => countColumn(state)),
    countColumn("failed", undefined, (row) => href("failures", { place: row.name })),
    ...RARE.filter((state) => sources.some((row) => row[state])).map((state) => countColumn(state)),
  ];
  return html`
    <section>
      <h2>Sources</h2>
      ${sources.length
        ? html`<${LongTable} label="Sources" noun="sources" columns=${columns} rows=${sources} />`
        : html`<p class="faint">This node has none.</p>`}
    </section>
    <${Later} title="Scheduled" columns=${SCHEDULED} rows=${scheduled} />
    <${Later} title="Calendars" columns=${CALENDARS} rows=${calendars} />`;
}
