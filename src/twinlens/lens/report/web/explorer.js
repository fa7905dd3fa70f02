// A comparison's menus. Only what they choose is unpacked and drawn.
"use strict";

const menus = Object.fromEntries(
  ["pair", "measure", "inputs", "layer"].map(name => [name, document.getElementById(`menu-${name}`)]),
);
const MOST_SIDE_BY_SIDE = 4;

// Keeps the menu's choice if it is still among the `labels`.
function fillMenu(menu, labels) {
  const chosen = menu.selectedOptions[0]?.textContent;
  menu.replaceChildren(...labels.map(label => new Option(label, label)));
  menu.selectedIndex = Math.max(0, labels.indexOf(chosen));
}

function chosenMeasure() {
  return comparison.measures[menus.measure.selectedIndex];
}

// The menu's last option, after the sets themselves, is all of them.
function onChosenInputs(rows) {
  const split = comparison.sets[menus.inputs.selectedIndex];
  return split === undefined ? rows : rows.filter(row => row.split === split);
}

function isScored(row) {
  return row.value !== null;
}

function haveOneName(row) {
  return row.component_a === row.component_b;
}

// A subject against itself has each pair of its layers once, if the measure is symmetric.
function withMirrorImages(rows, measure) {
  if (!measure.symmetric) return rows;
  const once = rows.filter(row => row.model_a === row.model_b && !haveOneName(row));
  const mirrored = row => ({ ...row, component_a: row.component_b, component_b: row.component_a });
  return [...rows, ...once.map(mirrored)];
}

function bestMatches(rows, measure) {
  const sign = measure.distance ? -1 : 1;
  const others = rows.filter(row => isScored(row) && !(row.model_a === row.model_b && haveOneName(row)));
  return groupsOf(others, row => [row.split, row.model_a, row.component_a]).map(own =>
    own.reduce((best, row) => (sign * row.value > sign * best.value ? row : best)),
  );
}

function haveTheSameLayers(rows) {
  const [first, second] = ["component_a", "component_b"].map(side => distinct(rows, side).sort());
  return JSON.stringify(first) === JSON.stringify(second);
}

async function showPair() {
  const [measure, pair] = [chosenMeasure(), menus.pair.selectedIndex];
  const [a, b] = comparison.pairs[pair];
  const chosen = async packs => onChosenInputs(await unpacked(packs[pair]));
  const fileName = stem => `${stem} ${a} ${b}${on(comparison.sets[menus.inputs.selectedIndex])}`;

  const rows = withMirrorImages(await chosen(measure.pairs), measure);
  const crossed = groupsOf(rows, row => [row.split, row.model_a]).some(
    own => own.length > 1 && !own.every(haveOneName),
  );
  const matches = bestMatches(rows, measure);
  const matching = rows.filter(row => haveOneName(row) && isScored(row));
  const profile = a !== b && haveTheSameLayers(rows) && matching.length ? matching : matches;

  const unscored = document.getElementById("unscored");
  const reason = rows.find(row => row.note)?.note;
  unscored.textContent = `This pair has no ${measure.name} here${reason ? `: ${reason}` : ""}.`;
  unscored.hidden = rows.some(isScored);

  await draw("layers", crossed && layersChart(rows, measure), { name: fileName(measure.name), rows });
  await draw("profile", profile.length && profileChart(profile, measure), {
    name: fileName(`${measure.name} by layer`),
    rows: profile,
  });
  list("matches", crossed ? matches : [], fileName(`${measure.name} matches`));
  list("outputs", await chosen(comparison.outputs), fileName("outputs"));
  const parting = await chosen(comparison.parting);
  await draw("parting", parting.length && partingChart(parting), { name: fileName("parting"), rows: parting });
  list("disagreements", await chosen(comparison.disagreements), fileName("disagreements"));
}

function choosePair({ model_a, model_b }) {
  const place = comparison.pairs.findIndex(
    ([a, b]) => (a === model_a && b === model_b) || (a === model_b && b === model_a),
  );
  if (place < 0) return;
  menus.pair.selectedIndex = place;
  update(showPair);
  document.getElementById("explorer").scrollIntoView();
}

async function alongTheSeries(measure) {
  if (!measure.series) return [];
  const places = new Map(measure.series.places.map(([pair, place]) => [JSON.stringify(pair), place]));
  const layers = await Promise.all(measure.layers.map(layer => unpacked(layer.pack)));
  return onChosenInputs(layers.flat())
    .map(row => ({ ...row, place: places.get(JSON.stringify([row.model_a, row.model_b])) }))
    .filter(row => isScored(row) && row.place !== undefined);
}

// Scores inside on the first of their sets, each with the pair's behaviour on every set.
async function withBehaviour(rows) {
  const behaviour = comparison.measures.find(measure => measure.behavioural);
  const pairOf = row => JSON.stringify([row.model_a, row.model_b]);
  const first = rows.filter(row => isScored(row) && row.split === rows[0].split);
  const inside = new Map(first.map(row => [pairOf(row), row]));
  return (await unpacked(behaviour?.layers[0]?.pack))
    .filter(row => isScored(row) && inside.has(pairOf(row)))
    .map(row => ({
      ...inside.get(pairOf(row)),
      behaviour: row.measure,
      behaviour_split: row.split,
      behaviour_value: row.value,
      behaviour_low: row.low,
      behaviour_high: row.high,
    }));
}

async function showAllPairs() {
  const measure = chosenMeasure();
  const shown = comparison.pairs.length > 1 && measure.layers.length > 0;
  document.getElementById("all-pairs").hidden = !shown;
  if (!shown) return;

  const layer = measure.layers[menus.layer.selectedIndex];
  const name = `${measure.name} ${layer.name}`;
  const rows = onChosenInputs(await unpacked(layer.pack));
  await draw("subjects", rows.length && subjectsChart(rows, measure), { name, rows, onClick: choosePair });
  const series = await alongTheSeries(measure);
  await draw("series", series.length && seriesChart(series, measure), {
    name: `${measure.name} series`,
    rows: series,
  });
  const links = onChosenInputs(await unpacked(measure.links));
  const points = links.length ? await withBehaviour(rows) : [];
  await draw("link", points.length && linkChart(points), { name: `link ${name}`, rows: points });
  list("links", links, `links ${measure.name}`);
}

// A key held down on a menu changes it faster than charts are drawn, so a redraw waits only once.
const stale = new Set();
function update(...parts) {
  for (const part of parts) {
    if (stale.has(part)) continue;
    stale.add(part);
    inTurn(() => {
      stale.delete(part);
      return part();
    });
  }
}

function measureChosen() {
  const measure = chosenMeasure();
  const term = document.createElement("dfn");
  term.textContent = measure.name;
  document.getElementById("meaning").replaceChildren(term, `: ${measure.meaning}`);
  fillMenu(menus.layer, measure.layers.map(layer => layer.name));
  update(showPair, showAllPairs);
}

function setUpMenus() {
  const { pairs, measures, sets } = comparison;
  fillMenu(menus.pair, pairs.map(([a, b]) => (a === b ? `${a} with itself` : `${a} and ${b}`)));
  fillMenu(menus.measure, measures.map(measure => measure.name));
  fillMenu(menus.inputs, [...sets, "All, side by side"]);
  menus.measure.selectedIndex = Math.max(0, measures.findIndex(measure => !measure.behavioural));
  if (sets.length <= MOST_SIDE_BY_SIDE) menus.inputs.selectedIndex = sets.length;
  menus.inputs.parentElement.hidden = sets.length === 1;

  menus.pair.addEventListener("change", () => update(showPair));
  menus.measure.addEventListener("change", measureChosen);
  menus.inputs.addEventListener("change", () => update(showPair, showAllPairs));
  menus.layer.addEventListener("change", () => update(showAllPairs));
  measureChosen();
}

setUpMenus();
