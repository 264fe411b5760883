import { Aligner } from "./aligner.js";
import { $, rounded, say } from "./dom.js";
import { parse } from "./markdown.js";
import { Passage } from "./passage.js";

export class Reply {
  node = $("#reply").content.firstElementChild.cloneNode(true);
  #thoughts = new Passage($(".thoughts", this.node));
  #answer = new Passage($(".answer", this.node), parse);
  #aligner = new Aligner();
  #asked = performance.now();
  #first; // { time, count }
  #last;
  #ending;
  #note = "";
  #problem = "";

  static from({ thoughts, answer, note, problem }) {
    const reply = new Reply();
    for (const piece of thoughts) reply.#thoughts.add(piece);
    for (const piece of answer) reply.#answer.add(piece);
    reply.#note = note;
    reply.end({ problem });
    return reply;
  }

  toJSON() {
    const isCut = this.node.ariaBusy === "true"; // by leaving the page
    const note = isCut ? `${this.#note} · stopped` : this.#note;
    return { thoughts: this.#thoughts.pieces, answer: this.#answer.pieces, note, problem: this.#problem };
  }

  get text() {
    return this.#answer.text;
  }

  get isEmpty() {
    return !this.text && !this.#thoughts.text;
  }

  read({ choices: [choice], usage }, contextLength) {
    if (!choice) return;
    const reasoning = choice.delta.reasoning ?? "", content = choice.delta.content ?? "";
    this.#aligner.add(choice.logprobs?.content ?? [], reasoning + content);
    for (const piece of this.#aligner.split(reasoning)) this.#thoughts.add(piece);
    for (const piece of this.#aligner.split(content)) this.#answer.add(piece);
    this.#last = { time: performance.now(), count: usage.completion_tokens };
    this.#first ??= this.#last;
    if (choice.finish_reason === "length") {
      const isFull = usage.total_tokens >= contextLength;
      this.#ending = isFull ? "the context is full; press Clear" : "reached the token limit; raise Max tokens for more";
    }
    this.#report();
  }

  end({ stopped, problem }) {
    this.node.ariaBusy = "false";
    if (stopped) {
      this.#ending = "stopped";
      this.#report();
    } else this.#problem = problem;
    this.draw();
  }

  draw() {
    $(".reasoning", this.node).hidden = !this.#thoughts.text;
    this.#thoughts.draw();
    this.#answer.draw();
    say($(".error", this.node), this.#problem);
    $(".note", this.node).textContent = this.#note;
  }

  #report() {
    const first = this.#first, last = this.#last;
    const flowing = first && last.count > first.count && last.time > first.time;
    const facts = [
      first && `${rounded(last.count)} ${last.count === 1 ? "token" : "tokens"}`,
      first && `first token in ${rounded(Math.round(first.time - this.#asked))} ms`,
      flowing && `${rounded((1000 * (last.count - first.count)) / (last.time - first.time))} tokens/s`,
      this.#ending,
    ];
    this.#note = facts.filter(Boolean).join(" · ");
  }
}
