// Asks the server, and keeps a view's figures up to date.

import { useEffect, useState } from "preact/hooks";
import { signal } from "./signal.js";

const PATIENCE_MS = 10_000;
const SILENT_MS = 3_000; // beyond the pause between two looks

export const session = signal({ token: sessionStorage.getItem("token") });
const actions = signal(0); // counts them, so that each makes all views look again

export function setToken(token, isRefused = false) {
  token ? sessionStorage.setItem("token", token) : sessionStorage.removeItem("token");
  session.set({ token, isRefused });
}

async function ask(path, options) {
  const { token } = session.get();
  let response, text;
  try {
    response = await fetch(`api/${path}`, { ...options, headers: { Authorization: `Bearer ${encodeToken(token)}` } });
    text = await response.text();
  } catch {
    throw new Error(options.method ? "No answer came, so it may or may not be done." : "The exchange does not answer.");
  }
  if (response.status === 401 && session.get().token === token) setToken(null, true);
  const answer = response.headers.get("Content-Type") === "application/json" ? JSON.parse(text) : null;
  if (response.ok && answer) return answer;
  throw new Error(answer?.error ?? `The server, or a proxy, answered with status ${response.status}.`);
}

// A header cannot carry other characters. No token has them, so the server refuses it as it should.
const encodeToken = (token) => token.replace(/[^ -~]/g, "?");

export const post = (operation, body) => ask(operation, { method: "POST", body: JSON.stringify(body) });

export const lookAgain = () => actions.set(actions.get() + 1);

// New figures may move a button away from under a pointer that is pressed, so they wait for its release.
let released = Promise.resolve();
addEventListener("pointerdown", () => {
  released = new Promise((resolve) => {
    for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => setTimeout(resolve), { once: true });
    setTimeout(resolve, 2000);
  });
});

function useNow() {
  const [, redraw] = useState();
  useEffect(() => {
    const timer = setInterval(() => released.then(() => redraw({})), 1000);
    return () => clearInterval(timer);
  }, []);
  return Date.now();
}

// Gives the last answer, its age in seconds, and what is wrong if the server has not renewed it.
export function useLook(operation, params = {}, pauseMs = 1000) {
  const path = `${operation}?${new URLSearchParams(params)}`;
  const [last, setLast] = useState({});
  const now = useNow();
  useEffect(() => {
    const ended = new AbortController();
    let timer;
    async function look() {
      clearTimeout(timer);
      if (!document.hidden) {
        const signal = AbortSignal.any([ended.signal, AbortSignal.timeout(PATIENCE_MS)]);
        const next = await ask(path, { signal }).then(
          (data) => () => ({ operation, path, data, heardAt: Date.now() }),
          (error) => (before) => ({ ...(before.path === path && before), operation, path, error: error.message }),
        );
        await released;
        if (ended.signal.aborted) return;
        setLast(next);
      }
      clearTimeout(timer);
      timer = setTimeout(look, pauseMs);
    }
    document.addEventListener("visibilitychange", look, { signal: ended.signal });
    look();
    return () => {
      ended.abort();
      clearTimeout(timer);
    };
  }, [path, actions.use()]);
  if (last.operation !== operation) return {};
  const isSilent = last.data && now - last.heardAt > pauseMs + SILENT_MS;
  return {
    data: last.data,
    isForThese: last.path === path,
    age: last.data && (now - last.heardAt) / 1000 + (last.data.age ?? 0),
    trouble: last.error ?? (isSilent ? "The exchange does not answer." : undefined),
  };
}
