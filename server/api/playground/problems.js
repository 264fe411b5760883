// A failure in plain words, with the next step.

import { settingFor } from "./settings.js";

const START_AGAIN = "Press Clear to start again, or send something shorter.";

function nextStep({ status, code, param, message }) {
  if (code === "invalid_api_key") return "Enter the key under Settings.";
  if (code === "model_not_found") return "Choose another model above.";
  if (code === "context_length_exceeded") {
    return param === "max_tokens" ? "Lower Max tokens under Settings, or press Clear to start again." : START_AGAIN;
  }
  if (param === "logprobs") return "Turn off token probabilities under Settings.";
  if (param === "top_logprobs") return "Set alternatives to 0 under Settings.";
  if (settingFor(param)) return `Change ${settingFor(param)} under Settings.`;
  if (status === 413) return START_AGAIN;
  if (status === 429 || status === 503) return "Send it again in a moment.";
  if (status === 400 && /image/.test(message)) return "Remove images, press Clear, or choose another model.";
  return "";
}

export function explain(error) {
  const isFull = error.code === "context_length_exceeded" && error.param !== "max_tokens";
  const lead = isFull ? "The conversation is too long for this model" : error.status && `Error ${error.status}`;
  const cause = [lead, error.message.replace(/\.?$/, ".")].filter(Boolean).join(": ");
  return `${cause} ${nextStep(error)}`.trim();
}
