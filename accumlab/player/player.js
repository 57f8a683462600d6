// Plays a scene (see scene.py).

import { button, make } from "../graph/viewport.js";
import { chipClass, graphView, reveal } from "./graph.js";

const MILLISECONDS_A_FRAME = 1400;
const CURVE = { width: 300, height: 64 };

// Each view has an element, and a function that shows a frame in it.

function sourceView(scene) {
  const rows = scene.lines.map(([number, text]) =>
    make("div", { class: "row" }, make("span", { class: "number" }, `${number}`), make("span", {}, text))
  );
  const element = make("div", { class: "source" }, ...rows);
  function show(frame) {
    const [first, last] = frame.lines;
    scene.lines.forEach(([number], place) => {
      rows[place].classList.toggle("current", first <= number && number <= last);
      if (number === first) reveal(element, rows[place]);
    });
  }
  return { element, show };
}

function captionView() {
  const element = make("div", { class: "caption", role: "status" });
  function show(frame) {
    element.replaceChildren(
      ...frame.caption.split("`").map((text, place) => place % 2 ? make("code", {}, text) : text),
    );
  }
  return { element, show };
}

function errorView() {
  const element = make("div", { class: "error" });
  function show(frame) {
    element.textContent = frame.error;
    element.hidden = !frame.error;
  }
  return { element, show };
}

function shareOf(share) {
  const chips = share.forwards.map((letter) => make("span", { class: chipClass(letter) }, letter));
  const name = share.name + (share.stepped ? " stepped" : "");
  const title = `${name.replace("call", "backward call")}: ${share.amount}`;
  const amount = make("span", { class: "amount" }, share.amount);
  return make("div", { class: "share", title }, make("span", {}, name), ...chips, amount);
}

function gradsView(scene) {
  const stacks = make("div", { class: "stacks" });
  const tallest = Math.max(1, ...scene.frames.flatMap((frame) => frame.stacks.map((stack) => stack.rows.length)));
  stacks.style.setProperty("--tallest", tallest);
  const label = make("div", { class: "label" }, "What each backward call added to .grad");
  function show(frame) {
    stacks.replaceChildren(...frame.stacks.map((stack) =>
      make(
        "div",
        { class: "stack" },
        make("div", { class: "shares" }, ...stack.rows.map(shareOf)),
        make("div", { class: "total" }, make("b", {}, stack.name), " ", make("span", {}, stack.total)),
      )
    ));
  }
  return { element: make("div", { class: "grads" }, label, stacks), show };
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
  const curve = make(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" },
    ...layers,
    veil,
    cursor,
  );
  const live = make("span");
  const keys = kinds.map((kind) => make("span", { class: `key ${kind}` }, kind));
  const total = make("div", { class: "total" }, make("b", {}, "memory"), " ", live);
  function show(frame, number) {
    live.textContent = `${frame.live} (${label})`;
    veil.setAttribute("x", across(number + 1));
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, across(number + 1));
  }
  return { element: make("div", { class: "memory" }, make("div", { class: "label" }, ...keys), curve, total), show };
}

function controlsView(scene, moveBy, moveTo, playOrPause) {
  const play = button("Play", "Play or pause", playOrPause);
  const slider = make("input", { type: "range", min: 0, max: scene.frames.length - 1, "aria-label": "Frame" });
  slider.addEventListener("input", () => moveTo(slider.valueAsNumber));
  const position = make("span", { class: "position" });
  const back = button("←", "Previous line", () => moveBy(-1));
  const on = button("→", "Next line", () => moveBy(1));
  function show(frame, number, isPlaying) {
    slider.value = number;
    play.textContent = isPlaying ? "Pause" : "Play";
    position.textContent = `${number + 1} of ${scene.frames.length}${frame.turn ? ` · ${frame.turn}` : ""}`;
  }
  return { element: make("div", { class: "controls" }, back, on, play, slider, position), show };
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
    root.classList.toggle("failed", Boolean(scene.frames[current].error));
    for (const view of Object.values(views)) view.show(scene.frames[current], current, timer !== null);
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

  const views = {
    controls: controlsView(scene, (frames) => moveTo(current + frames), moveTo, playOrPause),
    source: sourceView(scene),
    caption: captionView(),
    graph: graphView(scene),
    grads: gradsView(scene),
    memory: memoryView(scene),
    error: errorView(),
  };
  const row = (...children) => make("div", { class: "band" }, ...children);
  const root = make(
    "div",
    { class: "accumlab-player tex2jax_ignore", tabindex: 0, role: "group", "aria-label": "Step-through player" },
    views.controls.element,
    row(
      make("div", { class: "code" }, views.source.element, views.caption.element),
      views.graph.element,
    ),
    row(views.grads.element, views.memory.element),
    views.error.element,
    make("div", { class: "note" }, scene.note),
  );
  root.style.setProperty("--columns", 6 + Math.max(...scene.lines.map(([, text]) => text.length)));
  if (page) views.controls.element.append(saveButton(scene, page));
  function takeKey(event) {
    const targets = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: last };
    const [focused, ...around] = event.composedPath();
    if (![focused, ...around].includes(root) || event.altKey || event.metaKey || event.ctrlKey || event.shiftKey) {
      return;
    }
    if (event.key in targets) moveTo(targets[event.key]);
    else if (event.key === "Enter" && focused.matches(".opens")) focused.dispatchEvent(new Event("click"));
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
