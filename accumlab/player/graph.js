// The player's graph. It is drawn again only when a box is opened or closed. A move to another frame changes just
// classes and text, so boxes stay in place.

import { div, make, span, viewport } from "../graph/viewport.js";

const MARGIN = 12; // all in pixels
const TOP = 22;
const FRAME = { side: 6, heading: 34, foot: 12 }; // around an open box's parts
const ARROWHEAD = 6;
const MOST_ANIMATED = 100; // boxes; more would make a move slow

export function chipClass(letter) {
  return /^[A-Z]/.test(letter) ? `chip chip-${(letter.charCodeAt(0) - 65) % 6}` : "chip";
}

// Scrolls the pane alone: scrollIntoView would move the notebook too.
export function reveal(pane, element) {
  const outer = pane.getBoundingClientRect();
  const inner = element.getBoundingClientRect();
  function beyond(low, high) {
    if (inner[low] < outer[low]) return inner[low] - outer[low] - 24;
    return inner[high] > outer[high] ? inner[high] - outer[high] + 24 : 0;
  }
  pane.scrollTop += beyond("top", "bottom");
  if (element.ownerSVGElement) pane.scrollLeft += beyond("left", "right");
}

// Returns a rectangle for each box that is drawn. A column is as wide as its widest box, and a row as high.
function arrange({ boxes, grid }, opened) {
  const gap = { x: grid.across - grid.width, y: grid.down - grid.height };
  function sizeOf(box) {
    if (!opened.has(box)) return grid;
    const parts = box.parts.map(sizeOf);
    const height = parts.reduce((sum, part) => sum + part.height + gap.y, FRAME.heading + FRAME.foot - gap.y);
    return { width: Math.max(...parts.map((part) => part.width)) + 2 * FRAME.side, height };
  }
  function starts(key, side, first, space) {
    const sizes = [];
    for (const box of boxes) sizes[box[key]] = Math.max(sizes[box[key]] ?? 0, sizeOf(box)[side]);
    const found = [first];
    for (const size of sizes) found.push(found.at(-1) + (size ?? grid[side]) + space);
    return found;
  }
  function place(box, cell, middle, y) {
    const { width, height } = sizeOf(box);
    const placed = [{ box, cell, x: middle - width / 2, y, width, height, isOpen: opened.has(box) }];
    y += FRAME.heading;
    for (const part of opened.has(box) ? box.parts : []) {
      placed.push(...place(part, cell, middle, y));
      y += sizeOf(part).height + gap.y;
    }
    return placed;
  }
  const [lefts, tops] = [starts("column", "width", MARGIN, gap.x), starts("row", "height", TOP, gap.y)];
  const middleOf = (box) => (lefts[box.column] + lefts[box.column + 1] - gap.x) / 2;
  const placed = boxes.flatMap((box) => place(box, box, middleOf(box), tops[box.row]));
  return { placed, width: lefts.at(-1), height: tops.at(-1) };
}

// A curve with an arrowhead. It goes straight down if no box is in the way, and otherwise from side to side.
function arrow(start, end) {
  const isTop = end.previous?.cell.column !== end.cell.column;
  let points;
  if (end.y > start.y && (isTop || end.previous === start)) {
    const [x0, x1] = [start.x + start.width / 4, end.x + end.width / 4];
    points = [[x0, start.y + start.height], [x0, end.y - 4], [x1, end.y - 17], [x1, end.y]];
  } else {
    const [y0, y1] = [start.y + start.height / 2, end.y + end.height / 2];
    const [x0, away] = start.x >= end.x ? [start.x, -MARGIN] : [start.x + start.width, 20];
    points = [[x0, y0], [x0 + away, y0], [end.x - Math.abs(away), y1], [end.x, y1]];
  }
  const [[x, y], [beforeX, beforeY]] = [points[3], points[2]];
  const back = Math.atan2(beforeY - y, beforeX - x);
  const barb = (turn) => [x + ARROWHEAD * Math.cos(back + turn), y + ARROWHEAD * Math.sin(back + turn)];
  return make("path", { d: `M${points[0]} C${points.slice(1).join(" ")} M${barb(0.55)} L${x},${y} L${barb(-0.55)}` });
}

// A box of many leaves gets one edge to each column, or else they would hide the rest.
function edgesOf(scene, home) {
  const edges = new Map();
  for (const [from, to, isCarried] of scene.edges) {
    const [source, target] = [home[from], home[to]];
    const key = `${source.box.span} ${source.cell.leaves > 1 ? target.cell.column : target.box.span}`;
    if (source === target || edges.has(key)) continue;
    edges.set(key, { source, target, isCarried, element: arrow(source, target) });
  }
  return [...edges.values()];
}

function boxView({ box, x, y, width, height, isOpen }, largest) {
  const status = make("text", { class: "status", x: width / 2, y: isOpen ? 27 : 29 });
  const bar = make("rect", { class: "bar", y: height - 4, height: 4 });
  const tag = { back: make("rect", { y: height - 1, height: 15, rx: 7 }), text: make("text", { y: height + 10 }) };
  const ring = make("rect", { class: "ring", x: -3, y: -3, width: width + 6, height: height + 6, rx: 6 });
  const body = make("rect", { class: "body", width, height, rx: 3 });
  const title = make("text", { x: width / 2, y: 15 }, box.title);
  const element = make("g", { transform: `translate(${x} ${y})` }, ring, body, title, status, bar);
  element.append(make("g", { class: "tag" }, tag.back, tag.text));
  if (box.parts.length) element.append(make("text", { x: width - 6, y: 28 }, isOpen ? "−" : "+"));
  if (box.forward) {
    const back = make("rect", { x: -7, y: -7, width: 8 + 7 * box.forward.length, height: 15, rx: 4 });
    const letter = make("text", { x: -3 + 3.5 * box.forward.length, y: 4 }, box.forward);
    element.append(make("g", { class: chipClass(box.forward) }, back, letter));
  }
  if (box.heading) element.append(make("text", { class: "heading", x: width / 2, y: 13 - y }, box.heading));
  function show(look, mark, label) {
    const state = !look ? "future" : isOpen ? "open" : look.state;
    element.setAttribute("class", `box ${state} ${mark}${box.parts.length ? " opens" : ""}`);
    element.setAttribute("tabindex", look ? 0 : -1);
    status.textContent = look?.status ?? "";
    bar.setAttribute("width", look && !isOpen ? width * look.bytes / largest : 0);
    const text = label.length > 18 ? `${label.slice(0, 17)}…` : label;
    const size = text ? 10 + 6.1 * text.length : 0;
    tag.text.textContent = text;
    tag.text.setAttribute("x", width + 2 - size / 2);
    tag.back.setAttribute("x", width + 2 - size);
    tag.back.setAttribute("width", size);
  }
  return { element, body, show };
}

export function graphView(scene) {
  const { pane, buttons } = viewport();
  const tip = make("div", { class: "tip", role: "tooltip", hidden: "" });
  const keys = scene.legend.map(([name, text]) => span(`key ${name}`, text));
  const hint = scene.boxes.some((box) => box.parts.length) ? "Click a box with a + to open it. " : "";
  const element = div("graph", pane, tip, div("label legend", ...buttons, hint, ...keys));
  const opened = new Set();
  let items = []; // the boxes that are drawn
  let home = []; // the closed box of each node
  let edges = [];
  let current = 0;
  let pointedAt = null;

  function draw() {
    const { placed, width, height } = arrange(scene, opened);
    const closed = placed.filter((item) => !item.isOpen);
    const largest = closed.flatMap((item) => item.box.looks).reduce((most, look) => Math.max(most, look.bytes), 1);
    home = closed.flatMap((item) => Array(item.box.span[1] - item.box.span[0]).fill(item));
    closed.forEach((item, place) => item.previous = closed[place - 1]);
    items = placed.map((item) => Object.assign(item, boxView(item, largest)));
    for (const item of items) {
      for (const type of ["pointerenter", "focus"]) item.element.addEventListener(type, () => showTip(item));
      for (const type of ["pointerleave", "blur"]) item.element.addEventListener(type, () => showTip(null));
      if (item.box.parts.length) item.element.addEventListener("click", () => openOrClose(item.box));
    }
    edges = edgesOf(scene, home);
    const parts = [...items.filter((item) => item.isOpen), ...edges, ...closed].map((part) => part.element);
    const picture = make("svg", { viewBox: `0 0 ${width} ${height}`, style: `--width: ${width}px` });
    picture.classList.toggle("crowded", items.length > MOST_ANIMATED);
    for (const part of parts) picture.append(part);
    pane.replaceChildren(items.length ? picture : "This code builds no graph.");
    return width;
  }

  function openOrClose(box) {
    if (!opened.delete(box)) opened.add(box);
    draw();
    update();
    items.find((item) => item.box === box).element.focus({ preventScroll: true });
    showTip(null);
  }

  function showTip(item) {
    pointedAt = item;
    tip.hidden = !item?.look || item.isOpen;
    if (tip.hidden) return;
    const lines = [...item.box.about, ...item.holders ? [`held by ${item.holders}`] : [], ...item.look.details];
    tip.replaceChildren(...lines.map((line) => make("div", {}, line)));
    const room = element.getBoundingClientRect();
    const body = item.body.getBoundingClientRect();
    tip.style.left = "0";
    tip.style.left = `${Math.max(0, Math.min(body.left - room.left, room.width - tip.offsetWidth))}px`;
    tip.style.top = `${body.bottom - room.top + 6}px`;
  }

  function update() {
    const frame = scene.frames[current];
    const fault = home[frame.fault];
    const order = new Map([...new Set(frame.walked.map((node) => home[node]))].map((item, turn) => [item, turn]));
    const holders = Map.groupBy(frame.holders, ([node]) => home[node]);
    // Backward's walk is replayed in its own order, within half a second.
    const delay = (item) => `${(order.get(item) ?? 0) * Math.min(120, 500 / order.size)}ms`;
    for (const item of items) {
      item.look = item.box.looks.findLast((look) => look.from <= current);
      item.holders = [...new Set(holders.get(item)?.map(([, name]) => name))].join(", ");
      item.element.style.setProperty("--delay", delay(item));
      if (item === fault) item.show(item.look, "fault", "raised here");
      else item.show(item.look, order.has(item) ? "walked" : "", item.holders);
    }
    for (const { source, target, isCarried, element } of edges) {
      const isWalked = order.has(target) && target !== fault;
      const state = !source.look || !target.look ? "future" : isWalked ? "walked" : target.look.state;
      element.setAttribute("class", `edge ${state}${isCarried ? " carried" : ""}`);
      element.style.setProperty("--delay", delay(target));
    }
    showTip(pointedAt);
  }

  function show(frame, number) {
    current = number;
    update();
    const newest = home[frame.fault] ?? items.findLast((item) => item.look && item.cell.row);
    // Someone who has opened a box is looking at it.
    if (newest && !opened.size) reveal(pane, newest.body);
  }
  element.style.setProperty("--first-width", `${draw()}px`);
  return { element, show };
}
