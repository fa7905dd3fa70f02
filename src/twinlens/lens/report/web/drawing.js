// Drawing a chart in its figure, at a size that fits the screen.
"use strict";

const LEAST_SCALE = 0.75; // a chart that would shrink further is reflowed
const PHONE = 500;

// The dark end of viridis cannot be seen on a dark page. A continuous scale gets the same hues from
// a lighter violet, and a palette keeps to the lighter part. page.html changes the single colours.
const LIGHTER_VIRIDIS = { range: ["#9050e0", "#3b82f6", "#14b8c4", "#5ed36a", "#fde725"], interpolate: "rgb" };
const LIGHTER_PALETTE = { scheme: { name: "viridis", extent: [0.4, 1] } };
const darkMode = matchMedia("screen and (prefers-color-scheme: dark)");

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

// Every row that a chart was given, or those that its own menus choose.
function tableOf(spec) {
  const tables = new Set();
  const visit = node => {
    tables.add(rowsOf(node, spec) ?? []);
    partsOf(node).forEach(visit);
  };
  visit(spec);
  return [...tables].flat().filter(row => menusOf(spec).every(({ name, value }) => row[name] === value));
}

// Each is named for the column that it chooses by.
function menusOf(spec) {
  return (spec.params ?? []).filter(param => param.bind?.options);
}

function embedded(place, spec) {
  const options = { mode: "vega-lite", actions: false, renderer: "svg", tooltip: () => {} };
  return vegaEmbed(place, structuredClone(spec), options);
}

function usesViridis(spec) {
  return JSON.stringify(spec).includes('"viridis"');
}

function inPageColours(spec) {
  if (!darkMode.matches) return spec;
  return JSON.parse(JSON.stringify(spec), (key, value) => {
    if (key !== "scale" || !value?.scheme) return value;
    const { scheme, ...scale } = value;
    if (scheme === "viridis") return { ...scale, ...LIGHTER_VIRIDIS };
    return scheme.name === "viridis" ? { ...scale, ...LIGHTER_PALETTE } : value;
  });
}

async function embed(drawing, spec) {
  drawing.embedded?.finalize();
  drawing.embedded = await embedded(drawing.place, inPageColours(spec));
  return Number(drawing.place.querySelector("svg").getAttribute("width"));
}

async function fit(drawing) {
  const { id, place, spec } = drawing;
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
  for (const param of menusOf(spec)) {
    drawing.embedded.view.addSignalListener(param.name, (name, value) => {
      param.value = value;
      remember({ [`${id}.${name}`]: value });
    });
  }
}

// `view` has the choices of the page's menus that led to this chart.
async function draw(id, spec, view = {}) {
  const figure = document.querySelector(`figure[id="${CSS.escape(id)}"]`);
  for (const param of menusOf(spec)) {
    const wanted = remembered(`${id}.${param.name}`);
    if (param.bind.options.includes(wanted)) param.value = wanted;
  }
  const drawing = { ...drawings.get(id), id, place: figure.querySelector(".chart"), spec };
  drawings.set(id, drawing);
  await fit(drawing);
  const chosen = () => ({ ...view, ...Object.fromEntries(menusOf(spec).map(each => [each.name, each.value])) });
  offer(figure, id, chosen, format =>
    format === "csv"
      ? csvFile(tableOf(spec))
      : imageFile(spec, figure.querySelector("h3").textContent, chosen(), format),
  );
}

async function recolour() {
  for (const drawing of drawings.values()) {
    if (drawing.place.clientWidth && usesViridis(drawing.spec)) await fit(drawing);
  }
}

darkMode.addEventListener("change", () => inTurn(recolour));

async function refit() {
  for (const drawing of drawings.values()) {
    if (![0, drawing.room].includes(drawing.place.clientWidth)) await fit(drawing);
  }
}
