// The Markdown that models write, as elements. HTML stays text, and pictures are never loaded.
import { element } from "./dom.js";

const INLINE = /`([^`\n]+)`|\*\*(\S[^\n]{0,500}?)\*\*|\*([^\s*][^*\n]{0,500})\*|~~([^~\n]+)~~|\[([^\]\n]{1,300})\]\((https?:\/\/[^\s)]+)\)/g;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+(.*)$/;
const FENCE = /^\s*(```|~~~)/;
const OPENS_BLOCK = /^\s*(```|~~~|#{1,6}\s|>|([-*+]|\d{1,9}[.)])\s)/;
const DEEPEST = 8;

function inline(text) {
  const parts = [];
  let at = 0;
  for (const found of text.matchAll(INLINE)) {
    const [whole, code, strong, emphasis, struck, label, href] = found;
    parts.push(text.slice(at, found.index));
    if (code) parts.push(element("code", {}, code));
    else if (href) parts.push(element("a", { href, rel: "noopener noreferrer", target: "_blank", title: href }, label));
    else parts.push(element(strong ? "strong" : emphasis ? "em" : "s", {}, inline(strong ?? emphasis ?? struck)));
    at = found.index + whole.length;
  }
  return [...parts, text.slice(at)];
}

function takeWhile(lines, test) {
  const end = lines.findIndex((line) => !test(line));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function list(lines, depth) {
  const [, indent, marker] = lines[0].match(ITEM);
  const items = [];
  while (lines[0]?.match(ITEM)?.[1].length <= indent.length) {
    const first = lines.shift().match(ITEM)[3];
    const inner = takeWhile(lines, (line) => !line.trim() || line.search(/\S/) > indent.length);
    items.push(element("li", {}, inline(first), blocks(inner.map((line) => line.slice(indent.length + 1)), depth + 1)));
  }
  return /\d/.test(marker) ? element("ol", { start: parseInt(marker) }, items) : element("ul", {}, items);
}

function table(lines) {
  const [head, , ...rows] = takeWhile(lines, (line) => line.includes("|"));
  const row = (line, tag) => element("tr", {}, line.trim().replace(/^\||\|$/g, "").split("|").map((cell) => element(tag, {}, inline(cell.trim()))));
  return element("table", {}, row(head, "th"), rows.map((line) => row(line, "td")));
}

function blocks(lines, depth) {
  const made = [];
  while (lines.length) {
    const line = lines[0];
    const heading = line.match(/^(#{1,6})\s+(.*)/);
    if (!line.trim()) {
      lines.shift();
    } else if (FENCE.test(line)) {
      lines.shift();
      made.push(element("pre", {}, element("code", {}, takeWhile(lines, (inner) => !FENCE.test(inner)).join("\n"))));
      lines.shift();
    } else if (heading) {
      lines.shift();
      made.push(element(`h${Math.min(6, heading[1].length + 2)}`, {}, inline(heading[2])));
    } else if (/^\s*([-*_])\1{2,}\s*$/.test(line)) {
      lines.shift();
      made.push(element("hr"));
    } else if (ITEM.test(line) && depth < DEEPEST) {
      made.push(list(lines, depth));
    } else if (line.startsWith(">") && depth < DEEPEST) {
      const quoted = takeWhile(lines, (inner) => inner.startsWith(">")).map((inner) => inner.replace(/^> ?/, ""));
      made.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if (line.includes("|") && /^[\s:-]*\|[\s|:-]*$/.test(lines[1] ?? "")) {
      made.push(table(lines));
    } else {
      const paragraph = [lines.shift(), ...takeWhile(lines, (inner) => inner.trim() && !OPENS_BLOCK.test(inner))];
      made.push(element("p", {}, inline(paragraph.join("\n"))));
    }
  }
  return made;
}

export const markdown = (text) => blocks(text.split("\n"), 0);
