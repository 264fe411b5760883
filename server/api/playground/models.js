// Choosing among the server's models, and the key that lists them.

import { call } from "./api.js";
import { $, element, say } from "./dom.js";
import { keep, recall } from "./store.js";

const PAIR = { query: "What is a slot?", documents: ["A slot holds one sequence.", "Paris is in France."] };
const PURPOSES = { // of the models that do not chat, by task
  embed: { kind: "embeddings", does: "turns texts into vectors", path: "v1/embeddings", body: { input: "Hello" } },
  score: { kind: "reranking", does: "ranks documents for a query", path: "v1/rerank", body: PAIR },
  classify: { kind: "classification", does: "gives texts a label", path: "classify", body: { input: "Hello" } },
};

let cards = [], newestListing = 0;

export const chosenModel = () => cards[$("#model").selectedIndex];

/** The chosen name, and those before it. Aliases and adapters are listed after their model, which alone has metrics. */
export const namesInMetrics = () => cards.slice(0, $("#model").selectedIndex + 1).map(({ id }) => id).reverse();

function describe({ id, task }) {
  const { does, path, body } = PURPOSES[task], quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const command = [
    `curl ${new URL(path, location.href)}`,
    "-H 'Content-Type: application/json'",
    ...($("#key").value ? ['-H "Authorization: Bearer $API_KEY"'] : []),
    `-d ${quoted(JSON.stringify({ model: id, ...body }))}`,
  ];
  const heading = element("small", "", "shell", element("button", "copy", "Copy"));
  return [
    element("h2", "", `${id} ${does}, and does not chat.`),
    element("p", "", `Call it at /${path}:`),
    element("div", "code", heading, element("pre", "", command.join(" \\\n  "))),
  ];
}

function showChosen() {
  const card = chosenModel(), chats = !PURPOSES[card?.task];
  $("#log").hidden = $("#composer").hidden = !chats;
  $("#purpose").hidden = chats;
  $("#purpose").replaceChildren(...(chats ? [] : describe(card)));
  $("#attach").hidden = !card?.max_images;
  $("#message").placeholder = card?.max_images ? "Message, or paste or drop an image" : "Message";
}

function reportKey(error) {
  const isRefused = error?.code === "invalid_api_key", hasKey = Boolean($("#key").value.trim());
  const refusal = hasKey ? "The server does not accept this key." : "This server needs an API key.";
  say($("#key-state"), isRefused ? refusal : hasKey && !error ? "The key works." : "");
  $("#key-state").className = isRefused ? "error" : "";
  $("#key").ariaInvalid = isRefused;
  say($("#notice"), isRefused ? `${refusal} Enter ${hasKey ? "another" : "it"} under Settings.` : error?.message);
}

export async function listModels() {
  const listing = ++newestListing;
  const { data, error } = await call("v1/models").then((response) => response.json())
    .catch((error) => ({ data: [], error }));
  if (listing !== newestListing) return;
  cards = data;
  const wanted = recall("model") ?? $("#model").value;
  const chosen = cards.find(({ id }) => id === wanted) ?? cards.find(({ task }) => !PURPOSES[task]);
  const option = (card) => {
    const kind = card.parent ? "adapter" : PURPOSES[card.task]?.kind;
    return new Option(kind ? `${card.id} (${kind})` : card.id, card.id, false, card === chosen);
  };
  $("#model").replaceChildren(...cards.map(option));
  $("#model").hidden = !cards.length;
  reportKey(error);
  showChosen();
}

$("#key").addEventListener("change", listModels);
$("#model").addEventListener("change", () => {
  keep("model", $("#model").value);
  showChosen();
});
