// Markdown as document nodes. markdown-it only parses: the nodes are built from its tokens, so a
// model's text never passes through the browser's HTML parser, and nothing that it names is fetched.

import { fromTemplate } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

const parser = new MarkdownIt({ html: false, linkify: true });
parser.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);

export const renderMarkdown = (text) => [...build(parser.parse(text, {})).childNodes];

/** Turns a flat list of opening, closing and self-contained tokens into a tree. */
function build(tokens) {
  const open = [new DocumentFragment()];
  // The hidden tokens are the paragraphs of a tight list.
  for (const token of tokens.filter(({ hidden }) => !hidden)) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else open.at(-1).append(leaf(token));
  }
  return open[0];
}

function container(token) {
  if (token.type === "link_open") return link(token.attrGet("href"));
  const element = document.createElement(token.tag);
  if (token.attrGet("start") !== null) element.start = token.attrGet("start");
  // The only style that the parser gives is the alignment of a table's column.
  const alignment = token.attrGet("style")?.match(/left|center|right/);
  if (alignment) element.className = alignment[0];
  return element;
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "softbreak":
    case "hardbreak":
      return document.createElement("br");
    case "hr":
      return document.createElement("hr");
    case "code_inline":
      return Object.assign(document.createElement("code"), { textContent: token.content });
    case "code_block":
    case "fence":
      return codeBlock(token);
    case "image":
      return Object.assign(link(token.attrGet("src")), { textContent: `Image: ${token.content || "untitled"}` });
    default:
      return token.content;
  }
}

function link(href) {
  return Object.assign(document.createElement("a"), { href, title: href, target: "_blank", rel: "noreferrer" });
}

function codeBlock(token) {
  const block = fromTemplate("code-block");
  const [language] = token.info.trim().split(/\s/);
  block.querySelector("span").textContent = language;
  block.querySelector("code").textContent = token.content.replace(/\n$/, "");
  return block;
}
