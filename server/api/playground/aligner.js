/** Matches tokens to a reply's text. The text rules, since it omits markers and may lag behind the tokens. */
export class Aligner {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #partial = []; // tokens that hold the start of an unfinished character
  #waiting = []; // { text, tokens }, not shown yet

  add(tokens, text) {
    const fresh = tokens.flatMap((token) => this.#decode(token));
    const complete = text && fresh.map((piece) => piece.text).join("") === text; // then what waited was markup
    this.#waiting = complete ? fresh : [...this.#waiting, ...fresh];
  }

  *split(text) {
    while (text && this.#waiting.length) {
      const { text: spelt, tokens } = this.#waiting.shift();
      const match = [spelt, spelt.trimStart()].find((one) => one && (text.startsWith(one) || one.startsWith(text)));
      if (!match) continue;
      if (match.length > text.length) this.#waiting.unshift({ text: match.slice(text.length), tokens });
      yield { text: text.slice(0, match.length), tokens };
      text = text.slice(match.length);
    }
    if (text) yield { text };
  }

  #decode(token) {
    const text = this.#decoder.decode(Uint8Array.from(token.bytes), { stream: true });
    const tokens = (this.#partial = [...this.#partial, token]);
    if (!text) return [];
    this.#partial = endsMidCharacter(tokens.flatMap(({ bytes }) => bytes)) ? [token] : [];
    return [{ text, tokens }];
  }
}

function endsMidCharacter(bytes) {
  const decoder = new TextDecoder();
  decoder.decode(Uint8Array.from(bytes), { stream: true });
  return decoder.decode() !== "";
}
