"use strict";
// Draws the pages that reports/html.py wrote. Text from a trace only ever reaches the page through `textContent`.
const ROW_HEIGHT = 22;
const BLOCKS_AT_ONCE = 200;
const DEEPEST_INDENT = 30;
const byId = (id) => document.getElementById(id);
const sources = document.querySelectorAll("script.trace");
const tree = byId("tree");
const page = byId("page");

let trace;
let visible = []; // the numbers of the rows that are neither folded away nor filtered out
let folded = new Set();
let selected = 0;
let undrawn = []; // the rest of the open page

function element(tag, className, content = "") {
  const made = document.createElement(tag);
  made.className = className;
  made.textContent = content;
  return made;
}

const classes = (style) => style.split(" ").filter(Boolean).map((name) => "s-" + name).join(" ");
const pieces = (line) => line.map(([content, style]) => element("span", classes(style), content));
const plain = (line) => line.map(([content]) => content).join("");
const isMessage = (row) => row.style === "message";

function drawBlock([role, lead, content, style]) {
  // A quote's lead is its margin, which is drawn as a border in the same colour.
  const block = element("div", role === "quote" ? "quote " + classes(lead[0][1]) : role);
  block.append(...(role === "quote" ? [] : pieces(lead)), element("span", classes(style), content));
  return block;
}

function drawMoreOfPage() {
  while (undrawn.length && page.scrollHeight - page.scrollTop < 3 * page.clientHeight + 1) {
    page.append(...undrawn.splice(0, BLOCKS_AT_ONCE).map((number) => drawBlock(trace.blocks[number])));
  }
}

function showPage(conversation) {
  byId("show-detail").setAttribute("aria-pressed", !conversation);
  byId("show-conversation").setAttribute("aria-pressed", conversation);
  undrawn = [...(conversation ? trace.conversation : trace.rows[selected].page)];
  page.replaceChildren();
  page.scrollTop = 0;
  drawMoreOfPage();
}

function hasChildren(number) {
  const { rows } = trace;
  for (let next = number + 1; next < rows.length && rows[next].depth > rows[number].depth; next++) {
    if (byId("messages").checked || !isMessage(rows[next])) return true;
  }
  return false;
}

function drawRow(number, position) {
  const row = trace.rows[number];
  const drawn = element("div", "row");
  drawn.style.top = position * ROW_HEIGHT + "px";
  drawn.dataset.number = number;
  drawn.setAttribute("role", "treeitem");
  drawn.setAttribute("aria-level", row.depth + 1);
  drawn.setAttribute("aria-selected", number === selected);
  const name = element("span", "name");
  name.style.paddingLeft = 2 * Math.min(row.depth, DEEPEST_INDENT) + "ch";
  const fold = hasChildren(number) ? (folded.has(number) ? "▸" : "▾") : "";
  name.append(element("span", "fold", fold), ...pieces(row.name));
  const bar = element("span", "bar " + classes(row.style));
  [bar.style.left, bar.style.width] = row.bar.map((share) => share + "%");
  const lane = element("span", "lane");
  lane.append(bar);
  drawn.append(name, ...row.figures.map((figure) => element("span", "figure", figure)), lane);
  return drawn;
}

function drawRows() {
  const first = Math.floor(tree.scrollTop / ROW_HEIGHT);
  const inView = visible.slice(first, first + Math.ceil(tree.clientHeight / ROW_HEIGHT) + 1);
  byId("rows").replaceChildren(...inView.map((number, offset) => drawRow(number, first + offset)));
}

function matching(needle) {
  const inBlock = trace.blocks.map(([, lead, content]) => (plain(lead) + content).toLowerCase().includes(needle));
  return trace.rows.map((row) => plain(row.name).toLowerCase().includes(needle) || row.page.some((at) => inBlock[at]));
}

function arrange() {
  const { rows } = trace;
  const needle = byId("search").value.toLowerCase();
  const kept = needle ? matching(needle) : rows.map(() => true);
  rows.forEach((row, number) => (kept[number] &&= byId("messages").checked || !isMessage(row)));
  byId("found").textContent = needle ? kept.filter(Boolean).length + " found" : "spans";
  // Going backwards, the first shallower row after a kept one is its parent.
  for (let number = rows.length - 1, depth = 0; number >= 0; number--) {
    kept[number] ||= rows[number].depth < depth;
    if (kept[number]) depth = rows[number].depth;
  }
  visible = [];
  let foldedDepth = Infinity;
  rows.forEach((row, number) => {
    if (row.depth > foldedDepth) return;
    foldedDepth = folded.has(number) && !needle ? row.depth : Infinity;
    if (kept[number]) visible.push(number);
  });
  byId("rows").style.height = visible.length * ROW_HEIGHT + "px";
  drawRows();
}

function select(number) {
  selected = number;
  if (!visible.includes(number)) {
    folded.clear();
    byId("search").value = "";
    byId("messages").checked ||= isMessage(trace.rows[number]);
    arrange();
  }
  const top = visible.indexOf(number) * ROW_HEIGHT;
  tree.scrollTop = Math.min(Math.max(tree.scrollTop, top + ROW_HEIGHT - tree.clientHeight), top);
  drawRows();
  showPage(false);
}

function setFolded(number, isFolded) {
  if (isFolded) folded.add(number);
  else folded.delete(number);
  arrange();
}

function drawFinding({ line, row }) {
  const button = element("button", "");
  button.append(...pieces(line));
  button.onclick = () => select(row);
  const item = element("li", "");
  item.append(button);
  return item;
}

function open(index) {
  trace = JSON.parse(sources[index].textContent);
  folded = new Set();
  document.title = trace.title[0][0] + " · agent-trace";
  byId("title").replaceChildren(...pieces(trace.title));
  byId("scale").textContent = trace.duration;
  byId("findings").replaceChildren(...trace.findings.map(drawFinding));
  arrange();
  select(trace.first);
}

tree.onclick = ({ target }) => {
  const number = Number(target.closest(".row")?.dataset.number);
  if (Number.isNaN(number)) return;
  if (target.className === "fold") setFolded(number, !folded.has(number));
  else select(number);
};
tree.onkeydown = (event) => {
  const far = visible.length;
  const step = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: 20, PageUp: -20, Home: -far, End: far }[event.key];
  const folds = { ArrowLeft: true, ArrowRight: false, " ": !folded.has(selected) }[event.key];
  if (step && far) select(visible[Math.min(Math.max(visible.indexOf(selected) + step, 0), far - 1)]);
  else if (folds !== undefined) setFolded(selected, folds);
  else return;
  event.preventDefault();
};
tree.onscroll = drawRows;
page.onscroll = drawMoreOfPage;
window.onresize = () => {
  drawRows();
  drawMoreOfPage();
};
byId("search").oninput = byId("messages").onchange = arrange;
byId("show-detail").onclick = () => showPage(false);
byId("show-conversation").onclick = () => showPage(true);

const chooser = byId("traces");
for (const name of JSON.parse(document.querySelector("script.names").textContent)) chooser.add(new Option(name));
chooser.hidden = sources.length < 2;
chooser.onchange = () => open(chooser.selectedIndex);
open(0);
tree.focus();
