// Showing a mark's values. Vega's own tooltips ignore a tap, and can run off the screen.
"use strict";

const REACH = { pointermove: 10, click: 24 }; // pixels: a finger is wider than most marks
const MARGIN = 8;
const tooltip = document.getElementById("tooltip");

// A line or a band has the tooltip of its first point, so any other mark within reach comes first.
function markNear({ target, type, clientX, clientY }) {
  const marks = target.closest(".chart")?.querySelectorAll(".role-mark:not(.mark-line, .mark-area) > *");
  let [nearest, least] = [target.matches(".mark-line.role-mark > *") ? target : null, REACH[type]];
  for (const mark of marks ?? []) {
    if (mark === target) return mark;
    const { left, right, top, bottom } = mark.getBoundingClientRect();
    const across = Math.max(left - clientX, 0, clientX - right);
    const distance = Math.hypot(across, Math.max(top - clientY, 0, clientY - bottom));
    if (distance <= least) [nearest, least] = [mark, distance];
  }
  return nearest;
}

// After the pointer if there is room, or else before it, and always on the screen.
function beside(pointer, size, room) {
  const fits = pointer + 2 * MARGIN + size + MARGIN <= room;
  return `${Math.max(MARGIN, fits ? pointer + 2 * MARGIN : pointer - 2 * MARGIN - size)}px`;
}

function showTooltip(event) {
  const lines = Object.entries(markNear(event)?.__data__.tooltip ?? {});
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
