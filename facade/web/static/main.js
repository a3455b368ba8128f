// The frame of every view: the sign-in, the navigation, and the sentence that says how things stand.

import { render } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { Notice, Question } from "./acting.js";
import { duration, number } from "./format.js";
import { html } from "./html.js";
import { given, href, route } from "./location.js";
import { Age } from "./parts.js";
import { session, setToken, useLook } from "./server.js";
import { Actions } from "./views/actions.js";
import { Copies } from "./views/copies.js";
import { Failures } from "./views/failures.js";
import { Find } from "./views/find.js";
import { Overview } from "./views/overview.js";
import { Receiver, Receivers } from "./views/receivers.js";
import { Sources } from "./views/sources.js";

// `look` is the operation whose answer the view gets, and `reads` are the URL's parameters which that takes.
const VIEWS = {
  "": { title: "Overview", View: Overview, look: "overview", reads: ["page"] },
  failures: { title: "Failures", View: Failures },
  find: { title: "Find", View: Find },
  copy: { title: "Copy", View: Copies, look: "copies" },
  receivers: { title: "Receivers", View: Receivers, look: "receivers" },
  receiver: { title: "Receiver", View: Receiver, look: "receiver", reads: ["place"], under: "receivers" },
  sources: { title: "Sources", View: Sources, look: "sources" },
  actions: { title: "Actions", View: Actions },
};
const UNKNOWN = { title: "No such view", View: () => html`<section>There is no such view. Choose one above.</section>` };

function Verdict({ look: { data, trouble, age }, look }) {
  if (trouble) {
    return html`<div id="verdict" class="trouble">
      <h1>${trouble}</h1>
      ${data && html`<p>All below is ${duration(age)} old. The last word was: ${data.verdict.sentence}</p>`}
    </div>`;
  }
  return html`<div id="verdict" class=${data?.verdict.level}>
    <h1>${data?.verdict.sentence ?? "Loading…"}</h1><${Age} look=${look} />
  </div>`;
}

function Navigation({ current, outline, failed }) {
  const listed = Object.entries(VIEWS).filter(([name, { under }]) => !under && (name !== "copy" || outline?.has_copies));
  return html`<nav aria-label="Views">${listed.map(([name, { title }]) => html`
    <a key=${name} href=${href(name)} aria-current=${name === current ? "page" : undefined}>
      ${title}${name === "failures" && failed > 0 && html` <span class="badge failed">${number(failed)}</span>`}
    </a>`)}
  </nav>`;
}

// The keyboard goes on from the view when another is opened, or when what had the focus has gone.
function useFocusKeeper(view) {
  const main = useRef();
  const focused = useRef();
  const isFirst = useRef(true);
  useEffect(() => {
    if (!isFirst.current) main.current.focus({ preventScroll: true });
    isFirst.current = false;
    scrollTo(0, 0);
  }, [view]);
  useEffect(() => {
    const observer = new MutationObserver(() => {
      if (focused.current && !focused.current.isConnected && document.activeElement === document.body) {
        main.current.focus({ preventScroll: true });
      }
    });
    observer.observe(main.current, { childList: true, subtree: true });
    return () => observer.disconnect();
  }, []);
  return { ref: main, tabindex: -1, onFocusIn: (event) => (focused.current = event.target) };
}

function Console() {
  const { view, params } = route.use();
  const { title, View, look: operation, reads = [], under } = Object.hasOwn(VIEWS, view) ? VIEWS[view] : UNKNOWN;
  const look = useLook(operation ?? "verdict", given(Object.fromEntries(reads.map((name) => [name, params[name]]))));
  const outline = useLook("outline", {}, 5000).data; // a restart may bring another topology
  useLayoutEffect(() => {
    const mark = look.trouble || look.data?.verdict.level === "trouble" ? "(!) " : "";
    document.title = `${mark}${title} · ${outline?.name ?? "Restante"}`;
  });
  return html`
    <header>
      <span class="name"><img src="static/icon.svg" alt="" width="24" height="24" />${outline?.name}
        ${outline?.node && html` <span class="faint">on ${outline.node}</span>`}</span>
      <${Navigation} current=${under ?? view} outline=${outline} failed=${look.data?.failed} />
    </header>
    <${Verdict} look=${look} />
    <main ...${useFocusKeeper(view)} aria-label=${title} class=${look.trouble && operation && "stale"}>
      ${outline && (look.data || !operation) &&
        html`<${View} key=${view} data=${look.data} isStale=${Boolean(look.trouble)} ...${{ outline, params }} />`}
    </main>
    <${Notice} /><${Question} />`;
}

function SignIn({ isRefused }) {
  const [token, setTyped] = useState("");
  useLayoutEffect(() => void (document.title = "Restante"), []);
  function submit(event) {
    event.preventDefault();
    setToken(token.trim());
  }
  return html`<main><section id="sign-in">
    <h1>Restante</h1>
    ${isRefused && html`<p class="problem" role="alert">That token is not valid. It may have been renewed.</p>`}
    <p>Give the console's token. <code>restante token APP</code> prints it.</p>
    <form class="filters" onSubmit=${submit}>
      <label>Token <input type="password" autocomplete="current-password" required autofocus value=${token} onInput=${(event) => setTyped(event.target.value)} /></label>
      <button class="primary">Open</button>
    </form>
  </section></main>`;
}

// All that was shown goes with the token.
function App() {
  const { token, isRefused } = session.use();
  return token ? html`<${Console} key=${token} />` : html`<${SignIn} isRefused=${isRefused} />`;
}

render(html`<${App} />`, document.body);
