// The Markdown that models write, as a tree of { tag, className, start, children }. Its leaves are { at, text }:
// stretches of the source, which so keep their tokens. Links and HTML stay text.

const MAX_DEPTH = 8;
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/, HEADING = /^ {0,3}#{1,6} +/, QUOTE = /^ {0,3}> ?/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/, ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Code, or emphasis. A star inside a word or between spaces is arithmetic, and an underscore is part of a name.
const SPAN = /(`{1,3})(?!`)(.{1,500}?)\1|(?<![\w*\\])(\*{1,3})(?![\s*])(.{1,500}?)(?<![\s*])\3(?![\w*])/g;

const node = (tag, children, more) => ({ tag, children, ...more });
const cut = ({ at, text }, from, to) => ({ at: at + from, text: text.slice(from, to) });
const indentOf = ({ text }) => text.search(/\S|$/);
const isBlank = ({ text }) => !text.trim();
const outdent = (line, most) => cut(line, Math.min(most, indentOf(line)));

export function parse(source) {
  return blocks([...source.matchAll(/(?<=^|\n)[^\n]*/g)].map(({ 0: text, index }) => ({ at: index, text })), 0);
}

function blocks(lines, depth) {
  const made = [];
  for (let from = 0; from < lines.length; ) {
    if (isBlank(lines[from])) from++;
    else {
      const read = (depth < MAX_DEPTH && readerOf(lines, from)) || paragraph;
      const [block, to] = read(lines, from, depth + 1);
      made.push(block);
      from = to;
    }
  }
  return made;
}

/** Each reader returns its block, and the line after it. */
function readerOf(lines, from) {
  const { text } = lines[from];
  if (FENCE.test(text)) return code;
  if (HEADING.test(text)) return heading;
  if (RULE.test(text)) return () => [node("hr", []), from + 1];
  if (QUOTE.test(text)) return quote;
  if (ITEM.test(text)) return list;
  if (text.includes("|") && TABLE_RULE.test(lines[from + 1]?.text ?? "")) return table;
}

/** The first line after `from` that does not go on with it. */
function endOf(lines, from, goesOn) {
  let to = from + 1;
  while (to < lines.length && goesOn(lines[to], to)) to++;
  return to;
}

function joined(lines, read) {
  const newlineAfter = ({ at, text }) => ({ at: at + text.length, text: "\n" });
  return lines.flatMap((line, index) => (index ? [newlineAfter(lines[index - 1]), ...read(line)] : read(line)));
}

function paragraph(lines, from) {
  const to = endOf(lines, from, (line, index) => !isBlank(line) && !readerOf(lines, index));
  return [node("p", joined(lines.slice(from, to), spans)), to];
}

function heading(lines, from) {
  return [node("h3", spans(cut(lines[from], lines[from].text.match(HEADING)[0].length))), from + 1];
}

function code(lines, from) {
  const [, indent, fence, language] = lines[from].text.match(FENCE);
  const closing = new RegExp(`^ {0,${indent.length + 3}}${fence}+\\s*$`);
  const to = endOf(lines, from, ({ text }) => !closing.test(text));
  const body = joined(lines.slice(from + 1, to), (line) => [outdent(line, indent.length)]);
  const copy = node("button", [{ text: "Copy" }], { className: "copy" });
  const top = node("small", [node("span", [{ text: language }]), copy]);
  return [node("div", [top, node("pre", [node("code", body)])], { className: "code" }), to + 1];
}

function quote(lines, from, depth) {
  const to = endOf(lines, from, ({ text }) => QUOTE.test(text));
  const inner = lines.slice(from, to).map((line) => cut(line, line.text.match(QUOTE)[0].length));
  return [node("blockquote", blocks(inner, depth)), to];
}

function list(lines, from, depth) {
  const [, indent, number] = lines[from].text.match(ITEM), items = [];
  for (let item; (item = lines[from]?.text.match(ITEM)) && !item[2] === !number && !RULE.test(lines[from].text); ) {
    const to = endOf(lines, from, (line) => isBlank(line) || indentOf(line) > indent.length + 1);
    const rest = lines.slice(from + 1, to).map((line) => outdent(line, item[0].length));
    items.push(node("li", blocks([cut(lines[from], item[0].length), ...rest], depth)));
    from = to;
  }
  return [node(number ? "ol" : "ul", items, { start: number }), from];
}

function table(lines, from) {
  const to = endOf(lines, from, ({ text }) => text.includes("|"));
  const row = (line, tag) => {
    const cells = [...line.text.trimEnd().matchAll(/(?:\\\||[^|])+/g)].filter((cell) => cell.index || cell[0].trim());
    const trimmed = ({ 0: text, index }) => outdent(cut(line, index, index + text.trimEnd().length), Infinity);
    return node("tr", cells.map((cell) => node(tag, spans(trimmed(cell)))));
  };
  const rows = [row(lines[from], "th"), ...lines.slice(from + 2, to).map((line) => row(line, "td"))];
  return [node("div", [node("table", rows)], { className: "table" }), to];
}

function spans(line) {
  const made = [];
  let from = 0;
  for (const { 0: whole, 1: ticks, 3: stars, index } of line.text.matchAll(SPAN)) {
    const width = (ticks ?? stars).length, inner = cut(line, index + width, index + whole.length - width);
    made.push(cut(line, from, index), ticks ? node("code", [inner]) : node(width > 1 ? "strong" : "em", spans(inner)));
    from = index + whole.length;
  }
  return [...made, cut(line, from)];
}
