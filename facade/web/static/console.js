// Everything from the server goes into the page as text nodes, never as markup.

const STATES = ["queued", "waiting", "retrying", "failed", "applied"];
const STAGES = ["formation", "sending", "routing", "receiving", "deferral", "processing"];
const SVG = new Set(["g", "rect", "path", "text", "tspan", "title"]);
const byId = (id) => document.getElementById(id);
const number = (value) => Math.round(value).toLocaleString("en");
const shown = new Map();
let before = null;
let searched = null;

function takeToken() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given) {
    sessionStorage.setItem("token", given);
    history.replaceState(null, "", location.pathname);
  }
}

async function ask(operation, asked = {}, method = "GET") {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const response = method === "GET"
    ? await fetch(`api/${operation}?${new URLSearchParams(asked)}`, { headers })
    : await fetch(`api/${operation}`, { method, headers, body: JSON.stringify(asked) });
  if (response.status === 401) throw new Error("Open the link that `restante run --http` printed; it holds the token.");
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

function make(tag, attributes = {}, ...children) {
  const made = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.flat().filter(Boolean));
  return made;
}

// Draws only what has changed, so that an open traceback or a selection stays as it is.
function draw(id, data, build) {
  const text = JSON.stringify(data);
  if (shown.get(id) !== text) byId(id).replaceChildren(...build());
  shown.set(id, text);
}

async function act(operation, asked, question) {
  try {
    asked = await asked;
    if (question && !confirm(question)) return;
    const { count, superseded, failed } = await ask(operation, asked, "POST");
    const others = (superseded ? ` Superseded: ${number(superseded)}.` : "") + (failed ? ` Still failed: ${number(failed)}.` : "");
    const done = { retry: "Retrying", discard: "Discarded" }[operation];
    byId("notice").textContent = done ? `${done} ${number(count)} message${count === 1 ? "" : "s"}.${others}` : "";
  } catch (error) {
    byId("notice").textContent = error.message;
  }
  await Promise.allSettled([showOverview(), showStuck()]);
}

function button(label, operation, asked, question) {
  const made = make("button", {}, label);
  made.addEventListener("click", (event) => {
    event.preventDefault();
    act(operation, asked, question);
  });
  return made;
}

function box(x, y, name, parts, isTroubled) {
  const short = name.length > 34 ? `${name.slice(0, 33)}…` : name;
  const spans = parts.map(([text, kind], at) => make("tspan", { class: kind, dx: at ? 12 : 0 }, text));
  return make("g", { transform: `translate(${x} ${y})` },
    make("title", {}, name),
    make("rect", { width: x > 1 ? 460 : 260, height: 54, rx: 8, class: isTroubled ? "troubled" : "" }),
    make("text", { x: 14, y: 23, class: "title" }, short),
    make("text", { x: 14, y: 42 }, spans));
}

function picture({ outline, receivers, sources, paused }, rates) {
  const height = 66 * Math.max(outline.sources.length, outline.receivers.length);
  const top = (names, name) => (height / names.length) * (names.indexOf(name) + 0.5) - 27;
  const open = (counts, states) =>
    states.filter((state) => counts?.[state]).map((state) => [`${number(counts[state])} ${state}`, state]);
  byId("picture").setAttribute("viewBox", `0 0 1120 ${height}`);
  const routes = outline.routes.flatMap(({ source, receiver, classes, filtered }) => {
    const [from, to] = [top(outline.sources, source) + 27, top(outline.receivers, receiver) + 27];
    const carried = classes.join(", ").length < 45 ? classes.join(", ") : `${classes.length} classes`;
    const line = make("path", { d: `M261 ${from} C400 ${from} 340 ${to} 480 ${to} H659`, class: rates[receiver] ? "moving" : "" });
    const isFirst = outline.routes.find((other) => other.receiver === receiver).source === source;
    const label = make("text", { x: 650, y: to - 7, "text-anchor": "end", class: "faint" }, carried + (filtered ? " (filtered)" : ""));
    return isFirst ? [line, label] : [line];
  });
  const left = outline.sources.map((name) => {
    const parts = open(sources[name], ["scheduled", "registered", "retrying", "failed", "unrouted"]);
    return box(1, top(outline.sources, name), name, parts.length ? parts : [["source", "faint"]], sources[name]?.failed);
  });
  const right = outline.receivers.map((name) => {
    const rate = paused[name] ? ["paused", "waiting"] : [`${number(rates[name] ?? 0)}/s`, rates[name] ? "good" : "faint"];
    return box(659, top(outline.receivers, name), name, [rate, ...open(receivers[name], STATES)], receivers[name]?.failed);
  });
  return [...routes, ...left, ...right];
}

function counts({ classes, paused }) {
  const head = make("tr", {}, ["receiver", "class", ...STATES, ""].map((name) => make("th", {}, name)));
  const rows = Object.entries(classes).flatMap(([place, own]) => Object.entries(own).map(([name, states]) => {
    const isPaused = paused[place]?.some((each) => each === name || each === "*");
    return make("tr", {}, make("td", {}, place), make("td", {}, name),
      STATES.map((state) => make("td", { class: states[state] ? state : "faint" }, number(states[state]))),
      make("td", {}, isPaused ? button("Resume", "resume", { place, name }) : button("Pause", "pause", { place, name })));
  }));
  return [head, ...rows];
}

function table(header, rows) {
  if (!rows.length) return [];
  const cell = (value) => make("td", {}, typeof value === "number" ? number(value) : value ?? "-");
  return [make("tr", {}, header.map((name) => make("th", {}, name))), ...rows.map((row) => make("tr", {}, row.map(cell)))];
}

function showLater({ scheduled, calendars }) {
  draw("scheduled", scheduled, () => table(["source", "class", "scheduled", "next due", "fired", "cancelled", "late cancels"],
    scheduled.map((each) => [each.source, each.name, each.scheduled, each.next_due, each.fired, each.cancelled, each.too_late])));
  draw("calendars", calendars, () => table(["source", "calendar", "expression", "zone", "last", "next"],
    calendars.map((each) => [each.source, each.name, each.expression, each.tz, each.last, each.next])));
  byId("later").hidden = !scheduled.length && !calendars.length;
}

async function showOverview() {
  const status = await ask("overview");
  const now = performance.now();
  const rates = {};
  for (const [name, { applied }] of Object.entries(status.receivers)) {
    rates[name] = before?.receivers[name] ? (1000 * (applied - before.receivers[name].applied)) / (now - before.now) : 0;
  }
  before = { receivers: status.receivers, now };
  byId("name").textContent = status.outline.name + (status.node ? ` at ${status.node}` : "");
  document.title = `${status.outline.name} · Restante`;
  Object.assign(byId("running"), { textContent: status.running ? "running" : "stopped", className: `badge ${status.running ? "good" : "bad"}` });
  draw("problems", status.problems, () => status.problems.map((text) => make("p", {}, text)));
  draw("picture", [status.receivers, status.sources, status.paused, rates], () => picture(status, rates));
  draw("stages", status.depths, () => STAGES.map((stage) => make("li", {}, make("b", {}, number(status.depths[stage] ?? 0)), stage)));
  draw("counts", [status.classes, status.paused], () => counts(status));
  showLater(status);
  draw("search-class", status.outline.classes, () => Object.keys(status.outline.classes).map((name) => new Option(name, name)));
  document.querySelector("main").hidden = false;
}

function findings(list, otherwise) {
  if (!list.length) return [make("li", { class: "faint" }, otherwise)];
  return list.map((finding) => {
    const { remedy } = finding.chain.at(-1) ?? finding;
    return make("li", {},
      make("p", {}, make("span", { class: `badge ${finding.state}` }, finding.place), " ", finding.sentence),
      finding.chain.map((link) => make("p", { class: "link" }, link.sentence)),
      remedy && make("p", { class: "faint" }, "To clear it: ", make("code", {}, remedy)));
  });
}

function failure({ id, place, title, error, payload, headers, body, history, traceback }) {
  const events = history.map(([at, event]) => `${new Date(1000 * at).toLocaleString()}  ${event}`).join("\n");
  return make("details", {},
    make("summary", {},
      button("Discard", "discard", { place, ids: [id] }, `Discard ${title} for good?`),
      button("Retry", "retry", { place, ids: [id] }),
      make("b", {}, title), ` at ${place}: `, make("span", { class: "failed" }, error)),
    [traceback, payload, headers && JSON.stringify(headers, null, 2), body, events].filter(Boolean).map((text) => make("pre", {}, text)));
}

async function showStuck() {
  const { causes } = await ask("causes");
  draw("causes", causes, () => findings(causes, "Nothing is stuck."));
  const { errors, more } = await ask("errors");
  const note = more ? "There are more; `restante errors APP list` filters them." : !errors.length && "No message has failed.";
  draw("errors", errors, () => [...errors.map(failure), ...(note ? [make("p", { class: "faint" }, note)] : [])]);
  byId("retry-all").hidden = errors.length < 2;
  if (searched) await search();
}

async function search() {
  try {
    const found = (await ask("why", searched)).findings;
    draw("findings", found, () => findings(found, "No route carries this class."));
  } catch (error) {
    draw("findings", error.message, () => findings([], error.message));
  }
}

// A look that takes long is made less often, so the console never keeps a core busy.
async function keep(show, pause) {
  const began = performance.now();
  try {
    if (!document.hidden) await show();
  } catch (error) {
    const text = error instanceof TypeError ? "The exchange does not answer." : error.message;
    draw("problems", text, () => [make("p", {}, text)]);
    byId("running").textContent = "";
  }
  setTimeout(keep, Math.max(pause, 5 * (performance.now() - began)), show, pause);
}

byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  searched = { name: byId("search-class").value, key: byId("search-key").value };
  search();
});
// The ids are read before the question, so that what fails while it is open is left alone.
byId("retry-all").addEventListener("click", () => act("retry", ask("failed"), "Retry every failed message?"));
addEventListener("hashchange", takeToken);
takeToken();
keep(showOverview, 1000);
keep(showStuck, 2000);
