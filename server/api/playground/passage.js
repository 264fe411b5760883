import { element } from "./dom.js";
import { ensureTabStop, tint } from "./tokens.js";

const drawnFrom = new WeakMap(); // from an element to what it shows

/** A text that grows, and the tokens that spell it. `parse` turns it into a tree, as markdown.js does. */
export class Passage {
  text = "";
  pieces = []; // { text, tokens }, without tokens where probabilities were not asked for
  #starts = [];
  #place;
  #parse;

  constructor(place, parse = (text) => [{ at: 0, text }]) {
    this.#place = place;
    this.#parse = parse;
  }

  add(piece) {
    this.pieces.push(piece);
    this.#starts.push(this.text.length);
    this.text += piece.text;
  }

  draw() {
    this.#patch(this.#place, this.#parse(this.text));
    ensureTabStop(this.#place);
  }

  /** Changes only what differs, so that the focus, a selection and a button being pressed outlast the next token. */
  #patch(parent, tree) {
    const wanted = tree.flatMap((node) => (node.tag ? node : this.#byToken(node)));
    let shown = parent.firstChild;
    for (const node of wanted) {
      const was = shown && drawnFrom.get(shown);
      if (!was || ["tag", "className", "start", "tokens"].some((key) => was[key] !== node[key])) {
        const made = create(node);
        parent.insertBefore(made, shown);
        shown?.remove();
        shown = made;
      }
      if (node.tag) this.#patch(shown, node.children);
      else if (drawnFrom.get(shown)?.text !== node.text) shown.textContent = node.text;
      drawnFrom.set(shown, node);
      shown = shown.nextSibling;
    }
    while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  }

  /** A stretch of the text, cut where its tokens meet. */
  #byToken({ at, text }) {
    if (at === undefined) return [{ text }];
    let index = 0; // of the piece that holds `at`, by bisection
    for (let step = 2 ** 24; step >= 1; step /= 2) if (this.#starts[index + step] <= at) index += step;
    const leaves = [];
    for (let from = 0; from < text.length; index++) {
      const to = (this.#starts[index + 1] ?? Infinity) - at;
      leaves.push({ text: text.slice(from, to), tokens: this.pieces[index].tokens });
      from = to;
    }
    return leaves;
  }
}

function create({ tag, className = "", start, tokens }) {
  if (!tag && !tokens) return new Text();
  const made = element(tag ?? "span", tag ? className : "token");
  if (start) made.start = start;
  if (tokens) tint(made, tokens);
  return made;
}
