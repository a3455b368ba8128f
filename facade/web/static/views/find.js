// One object: where it stands at each receiver, and its failed messages, which can be edited here.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { decide, edit } from "../acting.js";
import { counted, time } from "../format.js";
import { html } from "../html.js";
import { href } from "../location.js";
import { Age, Findings, Looked } from "../parts.js";
import { useLook } from "../server.js";
import { Operation } from "./failures.js";

function Text({ title, text, left_out, isOpen }) {
  const details = useRef();
  useLayoutEffect(() => void (details.current && (details.current.open = Boolean(isOpen))), []); // then it is the reader's
  return text && html`<details ref=${details}>
    <summary>${title}</summary>
    <pre>${text}</pre>
    ${left_out > 0 && html`<p class="waiting">Cut short, by ${counted(left_out, "character")}. <code>restante errors APP show</code> prints all.</p>`}
  </details>`;
}

// Only what was changed is sent, so the other fields stay exactly as they are stored.
function Editor({ form, choice, onClose }) {
  const [changes, setChanges] = useState({});
  const [whole, setWhole] = useState(form.whole);
  const element = useRef();
  useLayoutEffect(() => element.current.elements[0].focus(), []);
  async function submit(event) {
    event.preventDefault();
    const fields = Object.entries(changes).filter(([name, text]) => text !== (form.fields[name] ?? ""));
    if (await edit({ ...choice, ...(form.fields ? { fields: Object.fromEntries(fields) } : { whole }) })) onClose();
  }
  const field = ([name, text]) => html`<label key=${name}>${name}
    <input value=${Object.hasOwn(changes, name) ? changes[name] : (text ?? "")} placeholder=${text === null ? "unchanged" : ""}
      spellcheck=${false} onInput=${(event) => setChanges({ ...changes, [name]: event.target.value })} />
  </label>`;
  return html`<form class="editor" ref=${element} onSubmit=${submit}>
    ${form.fields
      ? Object.entries(form.fields).map(field)
      : html`<label>The whole message
          <textarea required rows="8" spellcheck=${false} value=${whole} onInput=${(event) => setWhole(event.target.value)} />
        </label>`}
    <div class="buttons">
      <button type="button" onClick=${onClose}>Cancel</button><button class="primary">Save and retry</button>
    </div>
  </form>`;
}

function Failure({ failure }) {
  const [isEditing, setEditing] = useState(false);
  const choice = { place: failure.place, name: failure.name, key: failure.key, ids: [failure.id] };
  const headers = Object.entries(failure.headers ?? {}).map(([name, value]) => `${name}: ${value}`).join("\n");
  return html`<section class="failure">
    <h2><span><${Operation} of=${failure} />${failure.title} at ${failure.place}</span></h2>
    <p class="failed">${failure.error}</p>
    <div class="toolbar">
      <button onClick=${() => decide("retry", choice)}>Retry</button>
      ${failure.form && html`<button aria-expanded=${isEditing} onClick=${() => setEditing(!isEditing)}>Edit</button>`}
      <button onClick=${() => decide("discard", choice)}>Discard</button>
      <span class="faint">${counted(failure.attempts, "attempt")}, id <code>${failure.id}</code></span>
    </div>
    ${isEditing && html`<${Editor} form=${failure.form} choice=${choice} onClose=${() => setEditing(false)} />`}
    <${Text} title="Fields" ...${failure.payload} isOpen />
    <${Text} title="Received" ...${failure.body} isOpen />
    <${Text} title="Headers" text=${headers} />
    <${Text} title="Traceback" text=${failure.traceback} />
    <${Text} title="History" text=${failure.history.map(([at, event]) => `${time(at)}  ${event}`).join("\n")} />
  </section>`;
}

function Found({ name, objectKey }) {
  const look = useLook("find", { name, key: objectKey }, 3000);
  return html`<${Looked} look=${look}>${({ findings, failures, nodes }) => html`
    <section id="findings">
      <${Findings} findings=${findings} />
      ${nodes.map((node) => html`<p>${name} also goes to the node ${node}; ask its console too.</p>`)}
      ${!findings.length && !nodes.length && html`<p>This node holds nothing of it.</p>`}
      ${look.trouble && html`<${Age} look=${look} />`}
    </section>
    ${failures.map((failure) => html`<${Failure} key=${failure.id} failure=${failure} />`)}`}
  <//>`;
}

function Search({ params, outline }) {
  const names = Object.keys(outline.classes);
  const [name, setName] = useState(params.name ?? names[0]);
  const [key, setKey] = useState(params.key ?? "");
  useLayoutEffect(() => {
    setName(params.name ?? name);
    setKey(params.key ?? "");
  }, [params.name, params.key]);
  function submit(event) {
    event.preventDefault();
    location.hash = href("find", { name, key });
  }
  return html`<form class="filters" onSubmit=${submit}>
    <label>Class
      <select value=${name} onChange=${(event) => setName(event.target.value)}>
        ${[...new Set([...names, name])].map((each) => html`<option value=${each}>${each}</option>`)}
      </select>
    </label>
    <label>Key
      <input required value=${key} placeholder=${outline.classes[name]?.key.join(",")} onInput=${(event) => setKey(event.target.value)} />
    </label>
    <button class="primary">Find</button>
  </form>`;
}

export const Find = ({ params, outline }) => html`
  <section><${Search} params=${params} outline=${outline} /></section>
  ${params.name && "key" in params &&
    html`<${Found} key=${JSON.stringify([params.name, params.key])} name=${params.name} objectKey=${params.key} />`}`;
