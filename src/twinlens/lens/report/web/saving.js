// Saving a figure or a table from the page itself, with no other file and no network.
"use strict";

const FOR_DRAWING_ONLY = /^(shown .*|(panel|split)_number|title|decimals|state|layer|order|interval|interval_outside|dot|joined)$/;

// As in support/tables.py: an apostrophe keeps a spreadsheet from taking text for a formula.
// LibreOffice also ends a cell at a semicolon or a tab, unless it is in quotes.
function csvCell(value) {
  if (value === null || value === undefined) return "";
  if (typeof value !== "string") return String(value);
  const text = /^['=+\-@\t\r]/.test(value) ? `'${value}` : value;
  return /[",;\t\n\r]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function csvFile(rows) {
  const columns = [...new Set(rows.flatMap(Object.keys))].filter(name => !FOR_DRAWING_ONLY.test(name));
  const lines = [columns, ...rows.map(row => columns.map(name => row[name]))];
  const text = lines.map(cells => cells.map(csvCell).join(",") + "\n").join("");
  // Without a byte-order mark, a spreadsheet may read UTF-8 in the system's own encoding.
  const mark = /[^\0-\x7f]/.test(text) ? "\ufeff" : "";
  return new Blob([mark, text], { type: "text/csv;charset=utf-8" });
}

// Drawn anew at its full width, under its title and the choices that make its `view`.
async function imageFile(spec, heading, view, format) {
  const subtitle = Object.entries(view).map(each => each.join(": ")).join("; ");
  const title = { text: heading.match(/\S.{0,80}(?=\s|$)|\S+/g), subtitle, anchor: "start", offset: 12 };
  const image = await embedded(document.createElement("div"), { ...spec, title });
  const drawn = await (format === "svg" ? image.view.toSVG() : image.view.toCanvas(2));
  image.finalize();
  if (format === "svg") return new Blob([drawn], { type: "image/svg+xml" });
  return new Promise(resolve => drawn.toBlob(resolve));
}

function download(name, file) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(file);
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// Makes the buttons of a figure or a table save what `fileIn(format)` gives, named for its `view()`.
function offer(section, name, view, fileIn) {
  for (const button of section.querySelectorAll(".saving button")) {
    const format = button.dataset.format;
    button.onclick = async () => {
      const stem = [name, ...Object.values(view())].join(" ").replace(/[^\p{L}\p{N}_.]+/gu, "-");
      download(`${stem.slice(0, 200)}.${format}`, await fileIn(format));
    };
  }
}
