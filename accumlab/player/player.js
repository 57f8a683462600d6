// Plays a scene (see scene.py).

import { button, div, make, span } from "../graph/viewport.js";
import { chipClass, graphView, reveal } from "./graph.js";

const MILLISECONDS_A_FRAME = 1400;
const CURVE = { width: 300, height: 64 };

// Each view has an element, and a function that shows a frame in it.

function sourceView(scene) {
  const rows = scene.lines.map(([number, text]) => div("row", span("number", `${number}`), span("", text)));
  const element = div("source", ...rows);
  function show(frame) {
    const [first, last] = frame.lines;
    scene.lines.forEach(([number], place) => {
      rows[place].classList.toggle("current", first <= number && number <= last);
      if (number === first) reveal(element, rows[place]);
    });
  }
  return { element, show };
}

// In a caption, code stands between backticks.
function withCode(caption) {
  return caption.split("`").map((text, place) => place % 2 ? make("code", {}, text) : text);
}

function shareOf(share) {
  const chips = share.forwards.map((letter) => span(chipClass(letter), letter));
  const name = share.name + (share.stepped ? " stepped" : "");
  const title = `${name.replace("call", "backward call")}: ${share.amount}`;
  return make("div", { class: "share", title }, span("", name), ...chips, span("amount", share.amount));
}

function stackOf({ name, rows, total }) {
  return div("stack", div("shares", ...rows.map(shareOf)), div("total", make("b", {}, name), " ", total));
}

function gradsView(scene) {
  const tallest = Math.max(1, ...scene.frames.flatMap((frame) => frame.stacks.map((stack) => stack.rows.length)));
  const stacks = make("div", { class: "stacks", style: `--tallest: ${tallest}` });
  const element = div("grads", div("label", "What each backward call added to .grad"), stacks);
  return { element, show: (frame) => stacks.replaceChildren(...frame.stacks.map(stackOf)) };
}

function memoryView(scene) {
  const { kinds, points, peak, label } = scene.memory;
  const { width, height } = CURVE;
  const across = (frames) => width * frames / scene.frames.length;
  // Each layer is drawn from the floor up, so the highest comes first.
  const layers = kinds.map((kind, first) => {
    const steps = points.map(([at, ...sizes]) => {
      const size = sizes.slice(first).reduce((sum, part) => sum + part);
      return `H${across(at)} V${height * (1 - size / Math.max(1, peak))}`;
    });
    return make("path", { class: kind, d: `M0 ${height} ${steps.join(" ")} H${width} V${height} Z` });
  });
  const veil = make("rect", { class: "veil", width, height });
  const cursor = make("line", { class: "cursor", y2: height });
  const curve = make("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" });
  curve.append(...layers, veil, cursor);
  const live = make("span");
  const keys = kinds.map((kind) => span(`key ${kind}`, kind));
  const element = div("memory", div("label", ...keys), curve, div("total", make("b", {}, "memory"), " ", live));
  function show(frame, number) {
    live.textContent = `${frame.live} (${label})`;
    veil.setAttribute("x", across(number + 1));
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, across(number + 1));
  }
  return { element, show };
}

function controlsView(scene, moveBy, moveTo, playOrPause) {
  const play = button("Play", "Play or pause", playOrPause);
  const slider = make("input", { type: "range", min: 0, max: scene.frames.length - 1, "aria-label": "Frame" });
  slider.addEventListener("input", () => moveTo(slider.valueAsNumber));
  const position = span("position");
  const back = button("←", "Previous line", () => moveBy(-1));
  const on = button("→", "Next line", () => moveBy(1));
  function show(frame, number, isPlaying) {
    slider.value = number;
    play.textContent = isPlaying ? "Pause" : "Play";
    position.textContent = `${number + 1} of ${scene.frames.length}${frame.turn ? ` · ${frame.turn}` : ""}`;
  }
  return { element: div("controls", back, on, play, slider, position), show };
}

// The second argument is the text of an HTML file, before and after its scene.
function saveButton(scene, [before, after]) {
  return button("Save", "Save this player as one HTML file", () => {
    const text = JSON.stringify(scene).replaceAll("<", "\\u003c"); // so that the user's code can't end the script
    const href = URL.createObjectURL(new Blob([before, text, after], { type: "text/html" }));
    make("a", { href, download: "player.html" }).click();
    URL.revokeObjectURL(href);
  });
}

// Returns a function that stops it.
export function mount(parent, scene, page) {
  const last = scene.frames.length - 1;
  let current = 0;
  let timer = null;

  function show(number) {
    current = Math.max(0, Math.min(last, number));
    if (current === last) pause();
    const frame = scene.frames[current];
    root.classList.toggle("failed", Boolean(frame.error));
    caption.replaceChildren(...withCode(frame.caption));
    error.textContent = frame.error;
    error.hidden = !frame.error;
    for (const view of [controls, source, graph, grads, memory]) view.show(frame, current, timer !== null);
  }
  function pause() {
    clearInterval(timer);
    timer = null;
  }
  function moveTo(number) {
    pause();
    show(number);
  }
  function playOrPause() {
    if (timer !== null) return moveTo(current);
    timer = setInterval(() => show(current + 1), MILLISECONDS_A_FRAME);
    show(current === last ? 0 : current + 1);
  }

  const controls = controlsView(scene, (frames) => moveTo(current + frames), moveTo, playOrPause);
  const source = sourceView(scene);
  const caption = make("div", { class: "caption", role: "status" });
  const graph = graphView(scene);
  const grads = gradsView(scene);
  const memory = memoryView(scene);
  const error = div("error");
  const root = make(
    "div",
    { class: "accumlab-player tex2jax_ignore", tabindex: 0, role: "group", "aria-label": "Step-through player" },
    controls.element,
    div("band", div("code", source.element, caption), graph.element),
    div("band", grads.element, memory.element),
    error,
    div("label", scene.note),
  );
  root.style.setProperty("--columns", 6 + Math.max(...scene.lines.map(([, text]) => text.length)));
  if (page) controls.element.append(saveButton(scene, page));
  function takeKey(event) {
    const targets = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: last };
    const path = event.composedPath(); // it starts at what has the focus, even in a shadow root
    if (!path.includes(root) || event.altKey || event.metaKey || event.ctrlKey || event.shiftKey) return;
    if (event.key in targets) moveTo(targets[event.key]);
    else if (event.key === "Enter" && path[0].matches(".opens")) path[0].dispatchEvent(new Event("click"));
    else return;
    event.preventDefault();
    event.stopPropagation();
  }
  // On the window, it comes before JupyterLab's own handler, which still gets every other key.
  globalThis.addEventListener("keydown", takeKey, true);
  parent.append(root);
  show(scene.frames[last].error ? last : 0); // someone whose cell has just failed wants to see why
  return () => {
    pause();
    globalThis.removeEventListener("keydown", takeKey, true);
  };
}

export default { render: ({ model, el }) => mount(el, model.get("scene"), model.get("page")) };
