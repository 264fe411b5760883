// The server's state, and the plots of its load.

import { $, rounded } from "./dom.js";
import { listModels, namesInMetrics } from "./models.js";

const SECONDS_SHOWN = 60, POLL_MS = 1000;
const STATES = { loading: "Loading", draining: "Shutting down", backend_failed: "Failed" };
let samples = [];

const get = (path) => fetch(path, { cache: "no-store", signal: AbortSignal.timeout(10 * POLL_MS) });

async function health() {
  const response = await get("health");
  return response.ok ? "Live" : STATES[(await response.json()).error.code];
}

/** The load of all models together, and the cache of the chosen one. */
async function scrape() {
  const response = await get("metrics");
  if (!response.ok) throw new Error(response.statusText);
  const text = await response.text();
  const lines = (name) => text.match(new RegExp(`^vllm:${name}\\{.*$`, "gm")) ?? [];
  const valueOf = (line) => Number(line?.split(" ").at(-1));
  const total = (name) => (lines(name).length ? lines(name).reduce((sum, line) => sum + valueOf(line), 0) : NaN);
  const labels = namesInMetrics().map((name) => `model_name=${JSON.stringify(name)}`);
  const chosen = (name) =>
    labels.map((label) => lines(name).find((line) => line.includes(label))).find(Boolean) ?? lines(name)[0];
  const setting = (name) => Number(chosen("cache_config_info")?.match(new RegExp(`\\b${name}="(\\d+)"`))?.[1]);
  const cacheTokens = setting("num_gpu_blocks") * setting("block_size");
  return {
    generated: total("generation_tokens_total"),
    running: total("num_requests_running"),
    waiting: total("num_requests_waiting"),
    cacheTokens,
    cachePercent: cacheTokens ? 100 * valueOf(chosen("kv_cache_usage_perc")) : NaN,
  };
}

/** The least of 0.1, 0.2, 0.5, 1, 2 and so on that holds `value`, or 1 for nothing. */
function ceiling(value) {
  const decade = 10 ** Math.floor(Math.log10(value || 1));
  return decade * [1, 2, 5, 10].find((step) => step * decade >= value);
}

function plot(figure, names, unit = "") {
  const now = samples.at(-1);
  const top = ceiling(Math.max(0, ...samples.flatMap((sample) => names.map((name) => sample[name] || 0))));
  $(".top", figure).textContent = rounded(top) + unit;
  names.forEach((name, index) => {
    const runs = [[]]; // a missing reading leaves a gap
    for (const sample of samples) {
      if (Number.isFinite(sample[name])) runs.at(-1).push([sample.time - now.time, 1 - sample[name] / top]);
      else runs.push([]);
    }
    const drawn = runs.filter((run) => run.length), [area, line] = figure.querySelectorAll("g")[index].children;
    line.setAttribute("d", drawn.map((run) => `M${run.join("L")}`).join(""));
    area.setAttribute("d", drawn.map((run) => `M${run.join("L")}V1H${run[0][0]}Z`).join(""));
    figure.querySelectorAll("b")[index].textContent = Number.isFinite(now[name]) ? rounded(now[name]) + unit : "–";
  });
}

async function poll() {
  const [reading, told] = await Promise.all([scrape().catch(() => null), health().catch(() => null)]);
  const time = performance.now() / 1000, before = samples.at(-1);
  const rate = (reading?.generated - before?.generated) / (time - before?.time);
  samples = samples.filter((sample) => sample.time >= time - SECONDS_SHOWN);
  samples.push({ ...reading, time, rate: rate >= 0 ? rate : NaN }); // a restart resets the counter
  plot($("#throughput"), ["rate"]);
  plot($("#queue"), ["running", "waiting"]);
  plot($("#cache"), ["cachePercent"], "%");
  if (reading?.running >= 0) {
    $("#cache-size").textContent = reading.cacheTokens ? `of ${rounded(reading.cacheTokens)} tokens` : "not reported";
  }

  const state = told ?? (reading ? "Unknown" : "Unreachable");
  if (state === $("#status").dataset.state) return;
  $("#status").textContent = $("#status").dataset.state = state;
  // A restart may bring other models, and a proxy may pass /v1 but not the probes.
  if (state === "Live" || !before) listModels();
}

export async function watchServer() {
  for (const figure of document.querySelectorAll("figure")) figure.append($("#plot").content.cloneNode(true));
  for (;;) {
    if (!document.hidden) await poll();
    else if (samples.length) samples.splice(-1, 1, { time: samples.at(-1).time }); // a gap, for the time unwatched
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}
