// Tokens tinted by their probability, and the tooltip that lists their alternatives.

import { $, element } from "./dom.js";

const GAP = 6, ROWS_IN_ONE_COLUMN = 10;
const tokensOf = new WeakMap(); // from a span to the tokens that spell it

export function tint(span, tokens) {
  span.style.setProperty("--surprise", 1 - Math.exp(tokens.reduce((sum, token) => sum + token.logprob, 0)));
  span.tabIndex = -1;
  tokensOf.set(span, tokens);
}

/** Gives a text one tab stop. The arrow keys do the rest. */
export function ensureTabStop(text) {
  if (!$(".token[tabindex='0']", text)) $(".token", text)?.setAttribute("tabindex", 0);
}

function label(bytes) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(Uint8Array.from(bytes));
    return JSON.stringify(text).slice(1, -1).replaceAll('\\"', '"').replaceAll(" ", "·");
  } catch {
    return `bytes ${bytes.map((byte) => byte.toString(16).padStart(2, "0")).join(" ")}`;
  }
}

function alternativesTo(token) {
  const isChosen = (other) => String(other.bytes) === String(token.bytes) && other.logprob === token.logprob;
  const listed = token.top_logprobs.some(isChosen) ? token.top_logprobs : [...token.top_logprobs, token];
  return element("ol", "", ...listed.map((other) => {
    const percent = 100 * Math.exp(other.logprob);
    const shown = percent < 0.1 ? "<0.1%" : `${percent.toFixed(1)}%`;
    const row = element("li", isChosen(other) ? "chosen" : "", element("code", "", label(other.bytes)), shown);
    row.style.setProperty("--share", `${percent}%`);
    return row;
  }));
}

let inspected = null;

/** Shows the alternatives to `target` if it is a token, and else hides them. */
export function inspect(target) {
  const tip = $("#tip");
  if (target && (target === inspected || tip.contains(target))) return;
  inspected?.removeAttribute("aria-describedby");
  inspected = tokensOf.has(target) ? target : null;
  tip.hidden = !inspected;
  if (!inspected) return;
  inspected.setAttribute("aria-describedby", "tip");
  const caption = element("small", "", "Probabilities before temperature, top p and the other settings");
  tip.replaceChildren(caption, ...tokensOf.get(inspected).map(alternativesTo));
  tip.classList.toggle("wide", tip.querySelectorAll("li").length > ROWS_IN_ONE_COLUMN);
  placeTip();
}

function placeTip() {
  if (!inspected) return;
  const tip = $("#tip"), token = inspected.getBoundingClientRect(), log = $("#log").getBoundingClientRect();
  tip.hidden = token.bottom <= Math.max(log.top, 0) || token.top >= Math.min(log.bottom, innerHeight);
  const above = token.top - 2 * GAP, below = innerHeight - token.bottom - 2 * GAP;
  const goesBelow = tip.scrollHeight + 2 * tip.clientTop <= below || below >= above;
  tip.style.maxHeight = `${goesBelow ? below : above}px`;
  tip.classList.toggle("scrolls", tip.scrollHeight > tip.clientHeight);
  tip.style.top = `${goesBelow ? token.bottom + GAP : token.top - GAP - tip.offsetHeight}px`;
  const right = document.documentElement.clientWidth - tip.offsetWidth - GAP;
  tip.style.left = `${Math.max(GAP, Math.min(token.left, right))}px`;
}

// Not pointerover, which also fires when the text scrolls under a pointer at rest.
for (const type of ["pointermove", "pointerdown", "focusin"]) addEventListener(type, ({ target }) => inspect(target));
for (const type of ["scroll", "resize"]) addEventListener(type, placeTip, true);
addEventListener("keydown", (event) => {
  if (event.key === "Escape") inspect(null);
  if (!tokensOf.has(event.target)) return;
  const all = [...event.target.closest(".answer, .thoughts").querySelectorAll(".token")];
  const at = all.indexOf(event.target);
  const next = all[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: all.length - 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  for (const span of all) span.tabIndex = span === next ? 0 : -1;
  next.focus();
  inspect(next);
});
