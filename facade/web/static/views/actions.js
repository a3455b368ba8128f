import { number, time } from "../format.js";
import { html } from "../html.js";
import { given } from "../location.js";
import { Looked } from "../parts.js";
import { useLook } from "../server.js";
import { Pager, Table, textColumn } from "../table.js";

const NAMED = 3;

function some(names, count = names.length) {
  const more = Math.max(count, names.length) - Math.min(NAMED, names.length);
  return names.slice(0, NAMED).join(", ") + (names.length && more ? ` and ${number(more)} more` : "");
}

const COLUMNS = [
  textColumn("when", (action) => time(action.at)),
  textColumn("who", (action) => action.by),
  textColumn("did"),
  { name: "count", kind: "number", value: (action) => action.count, cell: ({ count }) => (count === undefined ? "–" : number(count)) },
  textColumn("to", ({ objects = [], ids, count, fields }) =>
    some(objects, ids && count) + (fields?.length ? ` (${fields.join(", ")})` : "")),
  textColumn("at", (action) => some(action.places)),
];

export function Actions({ params: { page } }) {
  const look = useLook("actions", given({ page }), 2000);
  return html`<${Looked} look=${look}>${(actions) => html`<section>
    <h2>Actions <span class="faint">by the console and the command line, newest first</span></h2>
    ${actions.total
      ? html`<${Table} label="Actions" columns=${COLUMNS} rows=${actions.items} keyOf=${(action) => action.at} />`
      : html`<p class="faint">No operator has done anything yet.</p>`}
    <${Pager} ...${actions} noun="actions" />
  </section>`}<//>`;
}
