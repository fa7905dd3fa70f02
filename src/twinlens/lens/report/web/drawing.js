// Drawing a chart in its figure, at a size that fits the screen.
"use strict";

const LEAST_SCALE = 0.75; // a chart that would shrink further is reflowed
const PHONE = 500;
const FOR_DRAWING_ONLY = ["said", "interval", "interval_outside", "dot"];

const drawings = new Map();
let turns = Promise.resolve();
let waiting = 0;

// Runs `work` after all that came before it. The body has `data-drawn` while nothing is waiting.
function inTurn(work) {
  waiting += 1;
  delete document.body.dataset.drawn;
  turns = turns
    .then(work)
    .catch(error => console.error(error))
    .then(() => new Promise(resume => setTimeout(resume)))
    .then(() => {
      waiting -= 1;
      if (!waiting) document.body.dataset.drawn = "true";
    });
}

// Every row that a chart was given.
function tableOf(spec) {
  const tables = new Set();
  const visit = node => {
    tables.add(rowsOf(node, spec) ?? []);
    partsOf(node).forEach(visit);
  };
  visit(spec);
  const wanted = ([name]) => !FOR_DRAWING_ONLY.includes(name);
  return [...tables].flat().map(row => Object.fromEntries(Object.entries(row).filter(wanted)));
}

async function embed(drawing, spec) {
  drawing.embedded?.finalize();
  const options = { mode: "vega-lite", actions: false, renderer: "svg" };
  drawing.embedded = await vegaEmbed(drawing.place, structuredClone(spec), options);
  return Number(drawing.place.querySelector("svg").getAttribute("width"));
}

async function fit(drawing) {
  const { place, spec, onClick } = drawing;
  const room = (drawing.room = place.clientWidth);
  place.style.minHeight = `${place.offsetHeight}px`; // or the page would jump while it is empty
  if (room < PHONE || (await embed(drawing, spec)) * LEAST_SCALE > room) {
    const narrow = reflowed(spec, room);
    const width = await embed(drawing, narrow);
    if (width > room) {
      squeeze(narrow, width, room);
      await embed(drawing, narrow);
    }
  }
  place.style.minHeight = "";
  if (onClick) {
    drawing.embedded.view.addEventListener("click", (_, item) => item?.datum && onClick(item.datum));
  }
}

// Without a `spec`, hides the figure. `rows` is its table, if that is not all of the chart's data.
async function draw(id, spec, { name = id, rows, onClick } = {}) {
  const figure = document.querySelector(`figure[id="${CSS.escape(id)}"]`);
  const place = figure.querySelector(".chart");
  drawings.get(id)?.embedded?.finalize();
  drawings.delete(id);
  figure.hidden = !spec;
  if (!spec) return place.replaceChildren();

  const drawing = { place, spec, onClick };
  drawings.set(id, drawing);
  await fit(drawing);
  offer(figure, name, format =>
    format === "csv" ? csvFile(rows ?? tableOf(spec)) : imageFile(drawing.embedded.view, format),
  );
}

// Fits the charts to a new width. Those with menus of their own keep their choices.
async function refit() {
  for (const drawing of drawings.values()) {
    if (drawing.room === drawing.place.clientWidth) continue;
    for (const param of drawing.spec.params ?? []) {
      if (param.bind && !param.select) param.value = drawing.embedded.view.signal(param.name);
    }
    await fit(drawing);
  }
}
