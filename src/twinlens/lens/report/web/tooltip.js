// Showing a mark's values. Vega's own tooltips ignore a tap, and can run off the screen.
"use strict";

const REACH = { pointermove: 10, click: 24 }; // pixels: a finger is wider than most marks
const MARGIN = 8;
const LINE_HANDICAP = 2; // pixels: a dot comes before a line that is only a little nearer
const tooltip = document.getElementById("tooltip");

// It shows which point of a line the tooltip is about, since the pointer may lie between two.
const ring = document.createElement("div");
ring.id = "tooltip-ring";
tooltip.after(ring);

function distanceToSegment(pointer, start, end) {
  const [across, down] = [end.x - start.x, end.y - start.y];
  const along = ((pointer.x - start.x) * across + (pointer.y - start.y) * down) / (across ** 2 + down ** 2);
  const share = Math.min(1, Math.max(0, along || 0));
  return Math.hypot(start.x + share * across - pointer.x, start.y + share * down - pointer.y);
}

// A line is one element, which Vega binds to its first point. The others are in that point's mark.
// Each segment offers the end that is nearer to the pointer.
function candidatesOnLine(line, pointer) {
  const toScreen = line.getScreenCTM();
  const points = (line.__data__?.mark.items ?? []).map(item => ({
    item,
    at: new DOMPoint(item.x, item.y).matrixTransform(toScreen),
  }));
  const fromPointer = ({ at }) => Math.hypot(at.x - pointer.x, at.y - pointer.y);
  return points.slice(1).flatMap((end, place) => {
    const start = points[place];
    if (start.item.defined === false || end.item.defined === false) return [];
    const nearer = fromPointer(start) <= fromPointer(end) ? start : end;
    return { ...nearer, distance: distanceToSegment(pointer, start.at, end.at) + LINE_HANDICAP };
  });
}

function candidateOf(mark, pointer) {
  const { left, right, top, bottom } = mark.getBoundingClientRect();
  const across = Math.max(left - pointer.x, 0, pointer.x - right);
  const down = Math.max(top - pointer.y, 0, pointer.y - bottom);
  return { item: mark.__data__, distance: Math.hypot(across, down) };
}

// Vega's `item` for the mark under the pointer, or else for the nearest within reach.
// For a point of a line, `at` is its place on the screen.
function markNear({ target, type, clientX, clientY }) {
  const pointer = { x: clientX, y: clientY };
  const marks = target.closest(".chart")?.querySelectorAll(".role-mark:not(.mark-area) > *");
  let nearest = { distance: REACH[type] };
  for (const mark of marks ?? []) {
    const isLine = mark.parentElement.matches(".mark-line");
    if (mark === target && !isLine) return { item: mark.__data__ };
    for (const candidate of isLine ? candidatesOnLine(mark, pointer) : [candidateOf(mark, pointer)]) {
      if (candidate.distance <= nearest.distance) nearest = candidate;
    }
  }
  return nearest;
}

// After the pointer if there is room, or else before it, and always on the screen.
function beside(pointer, size, room) {
  const fits = pointer + 2 * MARGIN + size + MARGIN <= room;
  return `${Math.max(MARGIN, fits ? pointer + 2 * MARGIN : pointer - 2 * MARGIN - size)}px`;
}

function showTooltip(event) {
  const { item, at } = markNear(event);
  ring.hidden = !at;
  if (at) Object.assign(ring.style, { left: `${at.x}px`, top: `${at.y}px` });
  const lines = Object.entries(item?.tooltip ?? {});
  tooltip.replaceChildren();
  for (const line of lines.filter(([, text]) => text !== "")) {
    const row = tooltip.insertRow();
    for (const text of line) row.insertCell().textContent = text;
  }
  tooltip.hidden = !lines.length;
  const { clientWidth, clientHeight } = document.documentElement;
  tooltip.style.left = beside(event.clientX, tooltip.offsetWidth, clientWidth);
  tooltip.style.top = beside(event.clientY, tooltip.offsetHeight, clientHeight);
}

for (const type of Object.keys(REACH)) document.querySelector("main").addEventListener(type, showTooltip);
addEventListener("scroll", () => (tooltip.hidden = true));
