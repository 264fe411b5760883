// The conversation. What the log shows of it is exactly what the next request sends.

import { call, chunksOf } from "./api.js";
import { $, element, say } from "./dom.js";
import { draft, draftIsReady, picture, setDraft } from "./draft.js";
import { chosenModel, listModels } from "./models.js";
import { explain } from "./problems.js";
import { Reply } from "./reply.js";
import { requestFor, settingsAreValid } from "./settings.js";
import { keep, recall } from "./store.js";
import { inspect } from "./tokens.js";

const log = $("#log");
let exchanges = []; // { question, reply }
let cleared = [];
let running = null; // { controller, exchange }

// ---- The log keeps its end in view, until the reader scrolls up from it.

let follows = true, lastTop = 0;
const follow = () => follows && (log.scrollTop = log.scrollHeight);

log.addEventListener("scroll", () => {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 4;
  if (isAtEnd || log.scrollTop < lastTop) follows = isAtEnd;
  lastTop = log.scrollTop;
});
log.addEventListener("load", follow, true); // of an image
new ResizeObserver(follow).observe(log);

function show({ question: { text, images }, reply }) {
  log.append(Object.assign(element("p", "user", ...images.map(picture), text), { dir: "auto" }), reply.node);
  follows = true;
  follow();
}

function showAll(next) {
  exchanges = next;
  inspect(null);
  log.replaceChildren();
  exchanges.forEach(show);
  $("#undo").hidden = !cleared.length;
}

// ---- Asking

function userTurn({ text, images }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: images.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text };
}

/** A question, put back in front of whatever has been written since. */
function withDraft({ text, images }) {
  return { text: [text, draft().text].filter(Boolean).join("\n"), images: [...images, ...draft().images] };
}

function setRunning(next) {
  running = next;
  if ([$("#send"), $("#stop")].includes(document.activeElement)) $("#message").focus();
  $("#send").disabled = Boolean(running);
  $("#stop").disabled = !running;
}

async function send(question) {
  const earlier = exchanges.flatMap((one) => [userTurn(one.question), { role: "assistant", content: one.reply.text }]);
  const request = requestFor([...earlier, userTurn(question)]), contextLength = chosenModel()?.max_model_len;
  const reply = new Reply(), exchange = { question, reply }, controller = new AbortController();
  cleared = [];
  $("#undo").hidden = true;
  exchanges.push(exchange);
  show(exchange);
  setRunning({ controller, exchange });
  let frame = 0;
  const draw = () => {
    frame = 0;
    reply.draw();
    follow();
  };
  try {
    const options = { method: "POST", body: JSON.stringify(request), signal: controller.signal };
    for await (const chunk of chunksOf(await call("v1/chat/completions", options))) {
      reply.read(chunk, contextLength);
      frame ||= requestAnimationFrame(draw);
    }
    finish(exchange, {});
  } catch (error) {
    finish(exchange, { problem: explain(error) });
    if (["model_not_found", "invalid_api_key"].includes(error.code)) listModels();
  }
}

function finish(exchange, { stopped, problem }) {
  if (running?.exchange !== exchange) return;
  const { question, reply } = exchange;
  running.controller.abort();
  reply.end({ stopped, problem });
  // An unanswered question goes back to the box: many templates insist that roles alternate.
  if (reply.isEmpty && (stopped || problem)) {
    exchanges.pop();
    reply.node.previousSibling.remove();
    reply.node.remove();
    setDraft(withDraft(question));
    say($("#refusal"), problem);
  }
  setRunning(null);
  follow();
}

const stop = () => running && finish(running.exchange, { stopped: true });

$("#composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  await draftIsReady();
  const question = draft();
  if (running || !(question.text.trim() || question.images.length) || !settingsAreValid()) return;
  setDraft({ text: "", images: [] });
  say($("#refusal"), "");
  send(question);
});
$("#message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  // A phone's keyboard has no Shift+Enter, so there Enter is the new line.
  if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  if (!event.repeat) $("#composer").requestSubmit();
});
$("#stop").addEventListener("click", stop);
$("#clear").addEventListener("click", () => {
  stop();
  if (exchanges.length) cleared = exchanges;
  showAll([]);
  say($("#refusal"), "");
  $("#message").focus();
});
$("#undo").addEventListener("click", () => {
  const restored = cleared;
  cleared = [];
  showAll(restored);
  $("#message").focus();
});

// ---- Leaving and coming back

/** Returns whether the chat was kept. Probabilities take most of the room, so they are the first to go. */
function save() {
  const waiting = running?.exchange.reply.isEmpty ? running.exchange : null;
  const answered = exchanges.filter((exchange) => exchange !== waiting);
  const chat = { exchanges: answered, cleared, draft: waiting ? withDraft(waiting.question) : draft() };
  const withoutTokens = (name, value) => (name === "tokens" ? undefined : value);
  if (keep("chat", chat) || keep("chat", chat, withoutTokens)) return true;
  keep("chat", chat, (name, value) => (name === "images" ? [] : withoutTokens(name, value)));
  return false;
}

export function restoreChat() {
  const saved = recall("chat"), revived = ({ question, reply }) => ({ question, reply: Reply.from(reply) });
  if (saved) {
    cleared = saved.cleared.map(revived);
    showAll(saved.exchanges.map(revived));
    setDraft(saved.draft);
  }
  document.addEventListener("visibilitychange", () => document.hidden && save());
  addEventListener("beforeunload", (event) => save() || event.preventDefault()); // which makes the browser ask first
}
