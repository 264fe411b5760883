// The server's API. URLs are relative, so the page works behind a path prefix.

import { $ } from "./dom.js";

/** Its message is the server's. `status`, `code` and `param` are there if the server gave them. */
const failure = (message, details) => Object.assign(new Error(message), details);

export async function call(path, options = {}) {
  const key = $("#key").value.trim();
  if (/[^ -~]/.test(key)) throw failure("The API key must be ASCII text.", { code: "invalid_api_key" });
  const headers = {
    "Content-Type": "application/json",
    "X-Requested-With": "playground", // shows that the page is the server's own, behind a proxy that rewrites Host
    ...(key && { Authorization: `Bearer ${key}` }),
  };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy may answer in HTML
  throw failure(response.statusText || "The server refused.", { ...body?.error, status: response.status });
}

export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failure(chunk.error.message, chunk.error);
      yield chunk;
    }
  }
}
