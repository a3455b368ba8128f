// A view and all that narrows it are in the URL's fragment, as in #/failures?place=warehouse&page=2.

import { setToken } from "./server.js";
import { signal } from "./signal.js";

export const route = signal();

export const given = (params) =>
  Object.fromEntries(Object.entries(params).filter(([, value]) => value !== undefined && value !== null));

export function href(view, params = {}) {
  const query = new URLSearchParams(given(params)).toString();
  return `#/${view}${query && `?${query}`}`;
}

export const changed = (params) => href(route.get().view, { ...route.get().params, ...params });

// For typing and sorting, which should not each be a step of the browser's history.
export function replace(params) {
  history.replaceState(null, "", changed(params));
  read();
}

function read() {
  if (location.hash.startsWith("#token=")) {
    // In a query a + would stand for a space. Here it is part of the token.
    setToken(new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token"));
    history.replaceState(null, "", route.get() ? changed({}) : location.pathname);
  }
  const [, view, query] = /^#?\/?([^?]*)\??(.*)/s.exec(location.hash);
  route.set({ view, params: Object.fromEntries(new URLSearchParams(query)) });
}

addEventListener("hashchange", read);
read();
