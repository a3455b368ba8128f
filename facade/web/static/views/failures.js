import { useState } from "preact/hooks";
import { decide } from "../acting.js";
import { number, time } from "../format.js";
import { html } from "../html.js";
import { changed, given, href, replace } from "../location.js";
import { Age, Badge, Looked } from "../parts.js";
import { useLook } from "../server.js";
import { actionColumn, countColumn, Pager, Table, textColumn } from "../table.js";

const FIRST_PAGES = { page: null, group_page: null };

export const Operation = ({ of }) => of.is_delete && html`<${Badge} kind="waiting">delete<//> `;

const Decisions = ({ choice, suffix = "", isOff = false, onDone }) => ["Retry", "Discard"].map((verb) => html`
  <button aria-disabled=${isOff} onClick=${async () => !isOff && (await decide(verb.toLowerCase(), choice)) && onDone?.()}>
    ${verb}${suffix}
  </button>`);

function Filters({ params, outline }) {
  const set = (name) => (event) => replace({ [name]: event.target.value || null, ...FIRST_PAGES });
  const choice = (label, name, values) => html`<label>${label}
    <select value=${params[name] ?? ""} onChange=${set(name)}>
      <option value="">all</option>
      ${[...new Set([...values, params[name] ?? values[0]])].map((value) => html`<option value=${value}>${value}</option>`)}
    </select>
  </label>`;
  return html`<div class="filters">
    <label>Error contains <input type="search" value=${params.error ?? ""} onInput=${set("error")} /></label>
    ${choice("At", "place", outline.places)} ${choice("Class", "name", Object.keys(outline.classes))}
    ${params.group && html`<a class="button" href=${changed({ group: null, ...FIRST_PAGES })}>Show all errors</a>`}
  </div>`;
}

function Groups({ groups, filter }) {
  const columns = [
    textColumn("error", undefined, (group) =>
      html`<${Operation} of=${group} /><a href=${changed({ group: group.id, ...FIRST_PAGES })}>${group.error}</a>`),
    textColumn("class", (group) => group.name),
    textColumn("at", (group) => group.place),
    countColumn("messages"),
    actionColumn((group) => html`<${Decisions} choice=${{ ...filter, group: group.id }} />`),
  ];
  return html`<section id="groups">
    <h2>By error <span class="faint">${number(groups.total)}</span></h2>
    <${Table} label="Errors" columns=${columns} rows=${groups.items} keyOf=${(group) => group.id} />
    <${Pager} ...${groups} param="group_page" noun="errors" />
  </section>`;
}

// The selection is by id, so it outlasts refreshes and pages, and never passes to a later message.
function Messages({ failures, filter }) {
  const [selected, setSelected] = useState(new Set());
  const onPage = failures.items.map((failure) => failure.id);
  const toggle = (ids, isOn) => setSelected(new Set(isOn ? [...selected, ...ids] : [...selected].filter((id) => !ids.includes(id))));
  const Tick = (ids, label) => html`<input type="checkbox" aria-label=${label}
    checked=${ids.every((id) => selected.has(id))} onChange=${(event) => toggle(ids, event.target.checked)} />`;
  const columns = [
    textColumn("message", undefined, (failure) => html`<span class="ticked">
      ${Tick([failure.id], `Select ${failure.title}`)}
      <span><${Operation} of=${failure} /><a href=${href("find", { name: failure.name, key: failure.key })}>${failure.title}</a></span>
    </span>`),
    textColumn("at", (failure) => failure.place),
    { ...textColumn("error"), kind: "long" },
    textColumn("failed", (failure) => failure.at && time(failure.at)),
    actionColumn((failure) => html`<${Decisions} choice=${{ ...filter, ids: [failure.id] }} onDone=${() => toggle([failure.id], false)} />`),
  ];
  return html`<section id="messages">
    <h2>Failed messages <span class="faint">${number(failures.total)}</span></h2>
    <div class="toolbar">
      <label class="ticked">${Tick(onPage, "Select this page")} This page</label>
      <${Decisions} choice=${{ ...filter, ids: [...selected] }} suffix=" ${number(selected.size)} selected"
        isOff=${!selected.size} onDone=${() => setSelected(new Set())} />
      <span class="gap" />
      <${Decisions} choice=${filter} suffix=" all ${number(failures.total)}" onDone=${() => setSelected(new Set())} />
    </div>
    <${Table} label="Failed messages" columns=${columns} rows=${failures.items} keyOf=${(failure) => failure.id} />
    <${Pager} ...${failures} noun="messages" />
  </section>`;
}

export function Failures({ params, outline }) {
  const { place, name, error, group, page, group_page } = params;
  const filter = given({ place, name, error, group });
  const look = useLook("failures", given({ ...filter, page, group_page }), 2000);
  const nothing = Object.keys(filter).length ? "No failed message matches." : "No message has failed.";
  return html`
    <section><${Filters} params=${params} outline=${outline} /><${Age} look=${look} /></section>
    <${Looked} look=${look}>${({ groups, failures, is_whole }) => html`
      ${!is_whole && html`<p class="problem waiting">Still reading. These are the first ${number(failures.total)}.</p>`}
      ${failures.total > 0 && html`
        <${Groups} groups=${groups} filter=${filter} />
        <${Messages} key=${JSON.stringify(filter)} failures=${failures} filter=${filter} />`}
      ${failures.total === 0 && is_whole && html`<section id="messages">${nothing}</section>`}`}
    <//>`;
}
