// A value that lives outside the components, and redraws those that use it when it is set.

import { useLayoutEffect, useState } from "preact/hooks";

export function signal(value) {
  const listeners = new Set();
  return {
    get: () => value,
    set(given) {
      value = given;
      for (const listener of listeners) listener({});
    },
    use() {
      const [, redraw] = useState();
      useLayoutEffect(() => {
        listeners.add(redraw);
        return () => listeners.delete(redraw);
      }, []);
      return value;
    },
  };
}
