// What the player and a snapshot's picture share: making elements, and a pane that pans and zooms.

const { document } = globalThis;
const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "g", "rect", "text", "path", "line"]);
const ZOOM = { step: 1.25, least: 0.1, most: 4 };
const SHORTEST_DRAG = 5; // pixels; a shorter one is a click

// Strings are added as text nodes and never as HTML, because they come from the user's code.
export function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const div = (classes, ...children) => make("div", { class: classes }, ...children);
export const span = (classes, ...children) => make("span", { class: classes }, ...children);

export function button(text, name, action) {
  const element = make("button", { type: "button", "aria-label": name, title: name }, text);
  element.addEventListener("click", action);
  return element;
}

// Returns a pane that scrolls, and its buttons. What is put in the pane must multiply its width by var(--zoom).
export function viewport() {
  const pane = make("div", { class: "pane", style: "overflow: auto; user-select: none; --zoom: 1" });
  let zoom = 1;
  let dragged = 0;

  // The point that is x and y from the pane's corner stays where it is.
  function zoomBy(factor, x = 0, y = 0) {
    const ratio = Math.min(ZOOM.most, Math.max(ZOOM.least, zoom * factor)) / zoom;
    const [left, top] = [(pane.scrollLeft + x) * ratio - x, (pane.scrollTop + y) * ratio - y];
    zoom *= ratio;
    pane.style.setProperty("--zoom", zoom);
    pane.scrollTo(left, top);
  }
  pane.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return; // a pinch on a touchpad also comes with Ctrl
    event.preventDefault();
    const corner = pane.getBoundingClientRect();
    zoomBy(ZOOM.step ** (-event.deltaY / 100), event.clientX - corner.left, event.clientY - corner.top);
  });
  pane.addEventListener("pointerdown", () => dragged = 0);
  pane.addEventListener("pointermove", (event) => {
    if (event.buttons !== 1 || event.pointerType !== "mouse") return; // a finger scrolls by itself
    dragged += Math.hypot(event.movementX, event.movementY);
    pane.scrollBy(-event.movementX, -event.movementY);
  });
  pane.addEventListener("click", (event) => {
    if (event.detail && dragged >= SHORTEST_DRAG) event.stopPropagation(); // `detail` is 0 for a keyboard click
  }, true);
  const zoomOut = button("−", "Zoom out", () => zoomBy(1 / ZOOM.step));
  const zoomIn = button("+", "Zoom in", () => zoomBy(ZOOM.step));
  return { pane, buttons: [zoomOut, zoomIn] };
}
