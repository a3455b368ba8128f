// Tables. On a narrow screen each row becomes a card, for which each cell carries its column's name.

import { duration, number } from "./format.js";
import { html } from "./html.js";
import { changed, replace, route } from "./location.js";

const PAGE = 50;

// A column has a `name`, and a `value` for a row. It may have a `cell` to show that by, and a `kind` for its style.
export const textColumn = (name, value = (row) => row[name], cell = undefined) => ({ name, value, cell });

export const countColumn = (name, value = (row) => row[name], link = undefined) => ({
  name,
  value,
  kind: "number",
  cell(row) {
    const shown = html`<span class=${value(row) ? name : "faint"}>${number(value(row) ?? 0)}</span>`;
    return link && value(row) ? html`<a href=${link(row)}>${shown}</a>` : shown;
  },
});

export const ageColumn = (name, value = (row) => row[name]) => ({
  name,
  value,
  kind: "number",
  cell: (row) => (value(row) === null ? "–" : duration(value(row))),
});

export const actionColumn = (cell) => ({ name: "", kind: "actions", cell });

export function Table({ label, columns, rows, keyOf = (row) => row.name, heading = (column) => column.name }) {
  const cell = (column, row) => {
    const isBlank = column.kind === "number" && !column.value(row);
    return html`<td class=${`${column.kind ?? ""} ${isBlank ? "blank" : ""}`} data-name=${column.name}>
      ${column.cell ? column.cell(row) : (column.value(row) ?? "–")}
    </td>`;
  };
  return html`<table aria-label=${label}>
    <thead><tr>${columns.map((column) => html`<th class=${column.kind}>${heading(column)}</th>`)}</tr></thead>
    <tbody>${rows.map((row) => html`<tr key=${keyOf(row)}>${columns.map((column) => cell(column, row))}</tr>`)}</tbody>
  </table>`;
}

// Shows nothing while all fit on one page.
export function Pager({ page, size, total, param = "page", noun }) {
  const last = Math.ceil(total / size);
  const step = (text, to) => html`<a class="button" href=${changed({ [param]: Math.min(Math.max(to, 1), last) })}
    aria-disabled=${to < 1 || to > last || to === page}>${text}</a>`;
  return last > 1 && html`<nav class="pager" aria-label=${`Pages of ${noun}`}>
    <span>${number((page - 1) * size + 1)}–${number(Math.min(page * size, total))} of ${number(total)} ${noun}</span>
    ${step("First", 1)}${step("Previous", page - 1)}${step("Next", page + 1)}${step("Last", last)}
  </nav>`;
}

function sorted(rows, column) {
  const order = column.kind === "number"
    ? (one, other) => (column.value(other) ?? -1) - (column.value(one) ?? -1)
    : (one, other) => String(column.value(one)).localeCompare(column.value(other), undefined, { numeric: true });
  return rows.toSorted(order);
}

// A table that is filtered, sorted and paged here, by the URL. Counts sort largest first.
export function LongTable({ label, columns, rows, noun }) {
  const { filter = "", sort, page } = route.use().params;
  const sortable = columns.filter((column) => column.value);
  const by = sortable.find((column) => column.name === sort) ?? sortable[0];
  const texts = sortable.filter((column) => column.kind !== "number");
  const has = (row) => texts.some((column) => `${column.value(row)}`.toLowerCase().includes(filter.trim().toLowerCase()));
  const found = sorted(rows.filter(has), by);
  const at = Math.max(1, Math.min(parseInt(page) || 1, Math.ceil(found.length / PAGE)));
  const sortBy = (name) => replace({ sort: name, page: null });
  const heading = (column) => column.value
    ? html`<button class="plain" aria-pressed=${column === by} onClick=${() => sortBy(column.name)}>${column.name}</button>`
    : column.name;
  return html`
    ${(rows.length > 5 || filter) && html`<div class="filters">
      <label>Filter
        <input type="search" value=${filter} onInput=${(event) => replace({ filter: event.target.value || null, page: null })} />
      </label>
      <label>Sort by
        <select value=${by.name} onChange=${(event) => sortBy(event.target.value)}>
          ${sortable.map((column) => html`<option value=${column.name}>${column.name}</option>`)}
        </select>
      </label>
    </div>`}
    ${found.length
      ? html`<${Table} ...${{ label, columns, heading }} rows=${found.slice((at - 1) * PAGE, at * PAGE)} />`
      : html`<p class="faint">None of the ${number(rows.length)} ${noun} matches.</p>`}
    <${Pager} page=${at} size=${PAGE} total=${found.length} noun=${noun} />`;
}
