// The settings panel, and the request that it makes of a conversation.

import { $, element } from "./dom.js";
import { keep, recall } from "./store.js";

const all = (selector) => [...$("#controls").querySelectorAll(selector)];
const sampling = all("[name]"), numbers = all("[type=number]");
const kept = [...numbers, $("#system"), $("#probabilities")]; // never the key
const nameOf = (input) => input.name || input.id;
const propertyOf = (input) => (input.type === "checkbox" ? "checked" : "value");
const labelOf = (input) => input.parentElement.firstChild.data.trim();

/** The label of the setting for a request's field, if it has one. */
export const settingFor = (field) => sampling.filter((input) => input.name === field).map(labelOf)[0];

export function requestFor(turns) {
  const system = $("#system").value, touched = sampling.filter((input) => input.value !== "");
  return {
    model: $("#model").value || undefined,
    messages: system.trim() ? [{ role: "system", content: system }, ...turns] : turns,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true }, // so a stopped reply has a count too
    ...Object.fromEntries(touched.map((input) => [input.name, input.valueAsNumber])),
    ...($("#probabilities").checked && { logprobs: true, top_logprobs: $("#alternatives").valueAsNumber }),
  };
}

const isRounded = (input) => Math.abs(input.valueAsNumber) > Number.MAX_SAFE_INTEGER; // by JavaScript
const isWrong = (input) => !input.disabled && (!input.validity.valid || isRounded(input));

function advice(input) {
  const { min, max, step, required } = input;
  const open = isRounded(input) ? " of up to 15 digits" : min && ` of at least ${min}`;
  const range = max ? ` from ${min} to ${max}` : open;
  return `Enter a ${step === "any" ? "" : "whole "}number${range}${required ? "" : ", or leave it empty"}.`;
}

function mark(input) {
  $("small", input.parentElement)?.remove();
  input.ariaInvalid = isWrong(input);
  if (isWrong(input)) input.parentElement.append(element("small", "error", advice(input)));
}

/** Leads the user to the first setting that is wrong, if any is. */
export function settingsAreValid() {
  numbers.forEach(mark);
  const wrong = numbers.find(isWrong);
  if (wrong) {
    $("#settings").open = true;
    wrong.focus();
  }
  return !wrong;
}

function changed() {
  $("#alternatives").disabled = !$("#probabilities").checked;
  for (const slider of all("[type=range]")) slider.value = slider.previousElementSibling.value || slider.defaultValue;
  numbers.filter((input) => input.ariaInvalid === "true").forEach(mark);
  keep("settings", Object.fromEntries(kept.map((input) => [nameOf(input), input[propertyOf(input)]])));
}

for (const slider of all("[type=range]")) {
  slider.ariaLabel = `${labelOf(slider)} slider`;
  slider.addEventListener("input", () => (slider.previousElementSibling.value = slider.value));
}
for (const input of numbers) input.addEventListener("change", () => mark(input));
$("#controls").addEventListener("input", changed);
$("#defaults").addEventListener("click", () => {
  for (const input of sampling) input.value = "";
  changed();
});

const saved = recall("settings") ?? {};
for (const input of kept) input[propertyOf(input)] = saved[nameOf(input)] ?? input[propertyOf(input)];
changed();
