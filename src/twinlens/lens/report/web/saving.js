// Saving a figure or a table from the page itself, with no other file and no network.
"use strict";

// As in support/tables.py: an apostrophe keeps a spreadsheet from taking text for a formula.
function csvCell(value) {
  if (value === null || value === undefined) return "";
  if (typeof value !== "string") return String(value);
  const text = /^['=+\-@\t\r]/.test(value) ? `'${value}` : value;
  return /[",\n\r]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function csvFile(rows) {
  const columns = [...new Set(rows.flatMap(Object.keys))];
  const lines = [columns, ...rows.map(row => columns.map(name => row[name]))];
  const text = lines.map(cells => cells.map(csvCell).join(",") + "\n").join("");
  return new Blob([text], { type: "text/csv;charset=utf-8" });
}

async function imageFile(view, format) {
  if (format === "svg") return new Blob([await view.toSVG()], { type: "image/svg+xml" });
  const canvas = await view.toCanvas(2);
  return new Promise(resolve => canvas.toBlob(resolve));
}

function download(name, file) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(file);
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// Makes the buttons of a figure or a table save what `fileIn(format)` gives.
function offer(section, name, fileIn) {
  const stem = name.replace(/[^\p{L}\p{N}_]+/gu, "-").slice(0, 120);
  for (const button of section.querySelectorAll(".saving button")) {
    const format = button.dataset.format;
    button.onclick = async () => download(`${stem}.${format}`, await fileIn(format));
  }
}
