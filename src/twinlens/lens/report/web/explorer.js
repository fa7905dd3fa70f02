// A comparison's menus. They choose rows for the charts and tables that explorer.py laid out.
"use strict";

const { parts, sets, meanings } = JSON.parse(document.getElementById("explorer").textContent);
const MENU_OF = { measure: "measure", pair: "pair", model_a: "from", component_a: "layer" };
const LAYER_FIELDS = ["component_a", "component_b", "layer"];
const ALL_SETS = "All, side by side";
const MOST_SIDE_BY_SIDE = 4;
const EXCERPT = 60; // characters

const menu = name => document.getElementById(`menu-${name}`);
const choice = column => menu(MENU_OF[column]).value;
const distinct = values => [...new Set(values)];

// Its choice is the address's if that is among the `options`. A menu with no choice is hidden.
function fillMenu(name, options, usual = options[0]) {
  menu(name).replaceChildren(...options.map(option => new Option(option, option)));
  menu(name).value = options.includes(remembered(name)) ? remembered(name) : usual;
  menu(name).parentElement.hidden = options.length < 2;
}

// Each menu offers what some figure has, given the menus before it.
function fillMenus() {
  fillMenu("measure", meanings.map(([name]) => name));
  for (const column of ["pair", "model_a", "component_a"]) {
    const options = parts.flatMap(({ menus, views }) => {
      const place = menus.indexOf(column);
      const follows = ([key]) => menus.slice(0, place).every((each, at) => key[at] === choice(each));
      return place > 0 ? views.filter(follows).map(([key]) => key[place]) : [];
    });
    fillMenu(MENU_OF[column], distinct(options), options.at(column === "component_a" ? -1 : 0));
  }
  const together = sets.length > 1 && sets.length <= MOST_SIDE_BY_SIDE;
  fillMenu("inputs", sets.length > 1 ? [...sets, ALL_SETS] : sets, together ? ALL_SETS : sets[0]);
  document.getElementById("meaning").textContent = meanings[menu("measure").selectedIndex].join(": ");
}

// The chart with these rows, and with only their subjects, layers, colours and entries in a legend.
function filled(chart, rows) {
  const spec = JSON.parse(JSON.stringify(chart), (key, node) => {
    if (key === "title" && /^\{model_[ab]\}$/.test(node)) return rows[0][node.slice(1, -1)];
    if (!node?.field || !(node.field in rows[0])) return node;
    if (key === "color" && node.field === "value") return fittedColour(node, rows);
    const present = distinct(rows.map(row => row[node.field]));
    if (["x", "y"].includes(key) && LAYER_FIELDS.includes(node.field) && node.scale) {
      node.scale.domain = present;
    }
    const values = node.legend?.values?.filter(each => present.includes(each));
    if (values) node.legend = values.length ? { ...node.legend, values } : null;
    return node;
  });
  return { ...spec, data: { values: rows } };
}

// The start of a long text, which opens to show all of it.
function foldedText(text) {
  const characters = [...text];
  if (characters.length <= EXCERPT) return text;
  const details = document.createElement("details");
  const summary = details.appendChild(document.createElement("summary"));
  const span = (className, textContent) => Object.assign(document.createElement("span"), { className, textContent });
  const excerpt = characters.slice(0, EXCERPT).join("").replaceAll("\n", " ");
  summary.append(span("excerpt", `${excerpt}… `), span("more", "Whole text"));
  details.append(text);
  return details;
}

// Shows the rows, without the columns that are empty.
function list(section, { headings, folded }, rows) {
  const table = section.querySelector("table");
  table.replaceChildren();
  const [head, body] = [table.createTHead().insertRow(), table.createTBody()];
  const lines = rows.map(() => body.insertRow());
  for (const heading of headings) {
    const texts = rows.map(row => row[`shown ${heading}`] ?? "");
    if (!texts.some(Boolean)) continue;
    head.appendChild(document.createElement("th")).textContent = heading;
    texts.forEach((text, place) => {
      const cell = lines[place].insertCell();
      cell.append(folded.includes(heading) ? foldedText(text) : text);
      cell.dataset.heading = heading;
      cell.classList.toggle("long", text.length > 24);
    });
  }
}

async function show(part) {
  const chosen = part.menus.map(choice);
  const split = sets[menu("inputs").selectedIndex];
  const [, pack, first, count] = part.views.find(([key]) => key.every((each, at) => each === chosen[at])) ?? [];
  const everySet = count ? await unpacked(part.packs[pack], first, count) : [];
  const rows = everySet.filter(row => split === undefined || row.split === split);
  const section = document.getElementById(part.name);
  section.hidden = !rows.length;
  if (!rows.length) return;

  const view = Object.fromEntries(part.menus.map((column, at) => [MENU_OF[column], chosen[at]]));
  if (menu("from").length < 2) delete view.from;
  if (sets.length > 1) view.inputs = split ?? sets.join(", ");
  if (part.charts) {
    section.querySelector("h3").textContent = rows[0].title ?? part.title;
    const unscored = rows.every(row => row.value === null); // the title then gives the reason
    for (const each of section.querySelectorAll(".quiet, .chart, .saving")) each.hidden = unscored;
    if (!unscored) await draw(part.name, filled(part.charts[view.measure ?? ""], rows), view);
  } else {
    list(section, part, rows);
    offer(section, part.name, () => view, () => csvFile(rows));
  }
}

// Scrolls to the chosen pair's chart, unless the reader is already at it or at the pair's later parts.
function revealPair() {
  const profile = document.getElementById("profile");
  if (!profile || profile.hidden) return;
  const inView = ({ name }) => {
    const { top, bottom } = document.getElementById(name).getBoundingClientRect();
    return bottom > innerHeight / 4 && top < (3 * innerHeight) / 4;
  };
  const below = profile.querySelector(".chart").getBoundingClientRect().bottom > innerHeight;
  if (below || !parts.filter(part => part.menus.includes("pair")).some(inView)) profile.scrollIntoView();
}

function linkToPair() {
  const line = document.getElementById("to-profile");
  if (!line) return;
  line.hidden = document.getElementById("profile")?.hidden ?? true;
  line.querySelector("a").textContent = `See ${choice("pair")} layer by layer`;
}

// A key held down on a menu changes it faster than charts are drawn, so a redraw waits only once.
let stale = false;
function choose(choices) {
  if (choices) remember(choices);
  fillMenus();
  const shown = [...document.querySelectorAll("#menus label:not([hidden]) select")];
  if (choices) remember(Object.fromEntries(shown.map(each => [each.id.slice("menu-".length), each.value])));
  if (stale) return;
  stale = true;
  inTurn(async () => {
    stale = false;
    for (const part of parts) await show(part);
    linkToPair();
  });
}

for (const name of [...Object.values(MENU_OF), "inputs"]) {
  menu(name).addEventListener("change", () => {
    choose({ [name]: menu(name).value });
    if (name === "pair" || name === "from") inTurn(revealPair);
  });
}
document.querySelector("#subjects .chart")?.addEventListener("click", ({ target, pointerType }) => {
  const { model_a, model_b } = target.__data__?.datum ?? {};
  if (model_a === undefined) return;
  const labels = [`${model_a} and ${model_b}`, `${model_b} and ${model_a}`];
  choose({ pair: [...menu("pair")].find(option => labels.includes(option.value)).value, from: model_a });
  if (pointerType !== "touch") inTurn(revealPair); // a tap is also the only way to see the cell's value
});
choose();
