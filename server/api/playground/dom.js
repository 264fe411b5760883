export const $ = (selector, within = document) => within.querySelector(selector);

export function rounded(value) {
  const digits = value < 1 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: value < 100 ? 1 : 0 };
  return value.toLocaleString("en", digits);
}

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export function say(place, text) {
  place.textContent = text ?? "";
  place.hidden = !text;
}
