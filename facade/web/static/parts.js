// What several views show alike.

import { duration } from "./format.js";
import { html } from "./html.js";
import { href } from "./location.js";

const FRESH_SECONDS = 4;

export const Badge = ({ kind, children }) => html`<span class="badge ${kind}">${children}</span>`;

export const Age = ({ look }) =>
  look.age > FRESH_SECONDS && html`<span class="age">These figures are ${duration(look.age)} old.</span>`;

// For a view that looks for itself: says what is wrong, and greys out what is no longer renewed.
export const Looked = ({ look, children }) => html`
  ${look.trouble && html`<p class="problem" role="alert">${look.trouble}</p>`}
  ${!look.data && !look.trouble && html`<p class="faint">Loading…</p>`}
  <div class=${look.trouble && "stale"}>${look.data && children(look.data)}</div>`;

function target({ place, name, key, state, group }) {
  if (key !== null) return href("find", { name, key });
  return group && state === "failed" ? href("failures", { group }) : href("receiver", { place });
}

const Sentence = ({ finding }) =>
  html`<a href=${target(finding)}>${finding.title}</a>${finding.sentence.slice(finding.title.length)}`;

export const Findings = ({ findings }) => html`<ol class="findings">
  ${findings.map((finding) => {
    const { remedy } = finding.chain.at(-1) ?? finding;
    return html`<li key=${JSON.stringify([finding.place, finding.name, finding.key, finding.group || finding.title])}>
      <p><${Badge} kind=${finding.state}>${finding.place}<//> <${Sentence} finding=${finding} /></p>
      ${finding.chain.map((link) => html`<p class="link"><${Sentence} finding=${link} /></p>`)}
      ${remedy && html`<p class="faint">To clear it: <code>${remedy}</code></p>`}
    </li>`;
  })}
</ol>`;
