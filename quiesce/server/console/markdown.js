// Renders Markdown as DOM elements. HTML is shown as text and images as links, so no resource is fetched.
import { createElement } from "./dom.js";

const MAX_DEPTH = 8;
const LINK_TARGET = String.raw`\(\s*<?((?:[^\s()<>]|\([^\s()]{0,200}\)){1,2000})>?(?:\s+"[^"]{0,200}")?\s*\)`;
const INLINE = new RegExp(
  [
    String.raw`\\(?<escaped>[!-/:-@[-\x60{-~])`,
    String.raw`(?<ticks>\x60{1,3})(?<code>[^]{1,2000}?)\k<ticks>`,
    String.raw`!?\[(?<label>[^\][]{0,500})\]${LINK_TARGET.replace("((?:", "(?<target>(?:")}`,
    String.raw`<?(?<bareUrl>https?://[!#-'*-;=?-_a-~]{0,2000}[\w/=#-])>?`,
    String.raw`\*\*(?<strong>\S(?:[^]{0,2000}?\S)??)\*\*(?!\*)`,
    String.raw`(?<!\w)__(?<underscoreStrong>\S[^_]{0,2000})__(?!\w)`,
    String.raw`~~(?<del>[^~]{1,2000})~~`,
    String.raw`(?<![\w*])\*(?<em>[^\s*](?:[^*\n]{0,1000}[^\s*])?)\*`,
    String.raw`(?<!\w)_(?<underscoreEm>[^\s_][^_\n]{0,1000})_(?!\w)`,
  ].join("|"),
  "g",
);
const FENCE = /^ {0,3}(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const LIST_ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;

function renderLink(target, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return label;
  return createElement("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, label);
}

export function renderInline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let offset = 0;
  for (const match of text.matchAll(INLINE)) {
    const { escaped, code, label, target, bareUrl, strong, underscoreStrong, del, em, underscoreEm } = match.groups;
    nodes.push(text.slice(offset, match.index));
    offset = match.index + match[0].length;
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(createElement("code", {}, code));
    else if (target) nodes.push(renderLink(target, label ? renderInline(label, depth + 1) : target));
    else if (bareUrl) nodes.push(renderLink(bareUrl, bareUrl));
    else nodes.push(createElement(del ? "del" : em || underscoreEm ? "em" : "strong", {}, renderInline(strong ?? underscoreStrong ?? del ?? em ?? underscoreEm, depth + 1)));
  }
  return [...nodes, text.slice(offset)];
}

const getIndent = (line) => line.search(/\S/);
const startsTable = (lines, index) => lines[index].includes("|") && TABLE_DIVIDER.test(lines[index + 1] ?? "");

// Yields [lines, build] for each block, where `build` creates the block's element.
function* parseBlocks(lines, depth) {
  const renderNested = (innerLines) => [...parseBlocks(innerLines, depth + 1)].map(([, build]) => build());
  for (let index = 0; index < lines.length; ) {
    const start = index++;
    const firstLine = lines[start];
    const takeLinesWhile = (predicate) => {
      while (index < lines.length && predicate(lines[index])) index++;
      return lines.slice(start, index);
    };
    let match;
    if (!firstLine.trim()) continue;
    if ((match = firstLine.match(FENCE))) {
      const closingFence = new RegExp(`^ *${match[1]}+ *$`);
      const blockLines = takeLinesWhile((line) => !closingFence.test(line));
      index++;
      yield [blockLines, () => createElement("pre", { tabindex: 0 }, createElement("code", {}, blockLines.slice(1).join("\n")))];
    } else if ((match = firstLine.match(HEADING))) {
      yield [[firstLine], () => createElement(`h${Math.min(6, match[1].length + 1)}`, {}, renderInline(match[2]))];
    } else if (RULE.test(firstLine)) {
      yield [[firstLine], () => createElement("hr")];
    } else if (QUOTE.test(firstLine) && depth < MAX_DEPTH) {
      const blockLines = takeLinesWhile((line) => QUOTE.test(line));
      yield [blockLines, () => createElement("blockquote", {}, renderNested(blockLines.map((line) => line.replace(QUOTE, ""))))];
    } else if ((match = firstLine.match(LIST_ITEM)) && depth < MAX_DEPTH) {
      const [margin, ordered] = [match[1].length + 1, /\d/.test(match[2])];
      const isItem = (line) => LIST_ITEM.test(line) && getIndent(line) <= margin && /^ *\d/.test(line) === ordered;
      const blockLines = takeLinesWhile((line) => !line.trim() || getIndent(line) > margin || isItem(line));
      yield [blockLines, () => createElement(ordered ? "ol" : "ul", { start: ordered && parseInt(match[2]) }, renderListItems(blockLines, isItem, renderNested))];
    } else if (startsTable(lines, start)) {
      const blockLines = takeLinesWhile((line) => line.includes("|"));
      yield [blockLines, () => renderTable(blockLines)];
    } else {
      const endsParagraph = (line) => [FENCE, HEADING, RULE, QUOTE, LIST_ITEM].some((pattern) => pattern.test(line)) || startsTable(lines, index);
      const blockLines = takeLinesWhile((line) => line.trim() && !endsParagraph(line));
      yield [blockLines, () => createElement("p", {}, renderInline(blockLines.join("\n")))];
    }
  }
}

function renderListItems(lines, isItem, renderNested) {
  const groups = [];
  let width = 0;
  for (const line of lines) {
    if (isItem(line)) groups.push([line.slice((width = line.match(LIST_ITEM)[0].length))]);
    else groups.at(-1).push(line.slice(Math.min(width, Math.max(0, getIndent(line)))));
  }
  const renderCheckbox = (line) => line.replace(/^\[([ x])\] /i, (fullMatch, mark) => (mark === " " ? "☐ " : "☑ "));
  return groups.map(([firstLine, ...rest]) => createElement("li", {}, renderNested([renderCheckbox(firstLine), ...rest])));
}

function renderTable([head, divider, ...rows]) {
  const splitCells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
  const alignments = splitCells(divider).map((cell) => cell.endsWith(":") && (cell.startsWith(":") ? "center" : "right"));
  const renderRow = (line, tag) => createElement("tr", {}, splitCells(line).map((cell, index) => createElement(tag, { class: alignments[index] }, renderInline(cell))));
  const body = createElement("tbody", {}, rows.map((line) => renderRow(line, "td")));
  return createElement("div", { class: "table", tabindex: 0 }, createElement("table", {}, createElement("thead", {}, renderRow(head, "th")), body));
}

// Renders streamed text incrementally. Unchanged blocks keep their DOM nodes, which preserves the text selection.
export class Markdown {
  node = createElement("div", { class: "prose" });
  text = "";
  #blockSources = [];
  #isRenderScheduled = false;

  appendText(text) {
    this.text += text;
    if (!this.#isRenderScheduled) requestAnimationFrame(() => this.#render());
    this.#isRenderScheduled = true;
  }

  #render() {
    this.#isRenderScheduled = false;
    let index = 0;
    for (const [lines, build] of parseBlocks(this.text.split(/\r?\n/), 0)) {
      const source = lines.join("\n");
      if (index >= this.#blockSources.length) this.node.append(build());
      else if (source !== this.#blockSources[index]) this.node.children[index].replaceWith(build());
      this.#blockSources[index++] = source;
    }
    while (this.#blockSources.length > index && this.#blockSources.pop()) this.node.lastChild.remove();
  }
}
