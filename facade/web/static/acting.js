// Carries out what an operator chooses: asks first where that is needed, and then says what came of it.

import { useLayoutEffect, useRef } from "preact/hooks";
import { html } from "./html.js";
import { given, route } from "./location.js";
import { lookAgain, post } from "./server.js";
import { signal } from "./signal.js";

const NOTICE_MS = 8000;
const ERROR_MS = 30_000;
const notice = signal();
const asking = signal();
let clearing;
let isActing = false;

function tell(text, kind, lastsMs) {
  clearTimeout(clearing);
  notice.set(text && { text, kind });
  if (lastsMs) clearing = setTimeout(tell, lastsMs);
}

const agrees = (question, label) => new Promise((answer) => asking.set({ ...question, label, answer }));

// Returns whether it was done. A second click while it is at work does nothing.
async function act(work) {
  if (isActing) return false;
  isActing = true;
  try {
    tell("Working…", "");
    const done = await work();
    tell(done?.text, "well", NOTICE_MS);
    return Boolean(done);
  } catch (error) {
    tell(error.message, "trouble", ERROR_MS);
    return false;
  } finally {
    isActing = false;
    lookAgain();
  }
}

// The server keeps the messages that it has counted for the question, so none that fails meanwhile is touched.
export const decide = (verb, choice) =>
  act(async () => {
    const question = await post("propose", given({ ...choice, verb }));
    const isPlain = verb === "retry" && choice.ids?.length === 1;
    if (isPlain || (await agrees(question, verb === "retry" ? "Retry" : "Discard"))) {
      tell("Working…", "");
      return post("decide", { proposal: question.proposal });
    }
  });

export const pause = (place, name) =>
  act(async () => {
    const remarks = ["Messages keep arriving and are stored. The pause outlasts restarts."];
    if (await agrees({ question: `Pause ${name ?? "all classes"} at ${place}?`, remarks, named: [] }, "Pause")) {
      return post("pause", given({ place, name }));
    }
  });

export const resume = (place, name) => act(() => post("resume", given({ place, name })));

export const edit = (change) => act(() => post("edit", change));

export function Notice() {
  const shown = notice.use();
  return html`<div id="notice" role="status">
    ${shown && html`<p class=${shown.kind}><span>${shown.text}</span><button onClick=${() => tell()}>Dismiss</button></p>`}
  </div>`;
}

export function Question() {
  const asked = asking.use();
  const dialog = useRef();
  useLayoutEffect(() => {
    if (asked) {
      tell();
      dialog.current.returnValue = "";
      dialog.current.showModal();
    }
  }, [asked]);
  useLayoutEffect(() => dialog.current.close(), [route.use()]); // it is about the view that it was asked in
  function closed() {
    asking.set();
    asked.answer(dialog.current.returnValue === "yes");
  }
  return html`<dialog ref=${dialog} onClose=${closed} aria-labelledby="question">
    ${asked && html`
      <h2 id="question">${asked.question}</h2>
      ${asked.named.length > 0 && html`<ul>${asked.named.map((title) => html`<li>${title}</li>`)}</ul>`}
      ${asked.remarks.map((text) => html`<p>${text}</p>`)}
      <div class="buttons">
        <button autofocus onClick=${() => dialog.current.close()}>Cancel</button>
        <button class="primary" onClick=${() => dialog.current.close("yes")}>${asked.label}</button>
      </div>`}
  </dialog>`;
}
