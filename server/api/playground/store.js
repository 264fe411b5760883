// What the tab keeps over a reload. Servers behind one proxy share an origin, so the path is in each name.

const nameOf = (part) => `slotserve-1 ${location.pathname} ${part}`;

export function recall(part) {
  try {
    return JSON.parse(sessionStorage.getItem(nameOf(part)));
  } catch {
    return null; // the browser may forbid storage
  }
}

/** Returns whether there was room. `replacer` is that of JSON.stringify. */
export function keep(part, value, replacer) {
  try {
    sessionStorage.removeItem(nameOf(part));
    sessionStorage.setItem(nameOf(part), JSON.stringify(value, replacer));
    return true;
  } catch {
    return false;
  }
}
