// A comparison's menus. They choose rows for the charts and tables that explorer.py laid out.
"use strict";

const { parts, sets, meanings } = JSON.parse(document.getElementById("explorer").textContent);
const MENU_OF = { measure: "measure", pair: "pair", model_a: "from", component_a: "layer" };
const LAYER_FIELDS = ["component_a", "component_b", "layer"];
const ALL_SETS = "All, side by side";
const MOST_SIDE_BY_SIDE = 4;

const menu = name => document.getElementById(`menu-${name}`);
const choice = column => menu(MENU_OF[column]).value;
const distinct = values => [...new Set(values)];

async function unpacked(pack) {
  const bytes = Uint8Array.from(atob(pack), character => character.charCodeAt(0));
  const inflated = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const { length, columns } = await new Response(inflated).json();
  return Array.from({ length }, (_, place) =>
    Object.fromEntries(Object.entries(columns).map(([name, cells]) => [name, cells[place % cells.length]])),
  );
}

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

// The chart with these rows, and with only their subjects, layers and entries in a legend.
function filled(chart, rows) {
  const spec = JSON.parse(JSON.stringify(chart), (key, node) => {
    if (key === "title" && /^\{model_[ab]\}$/.test(node)) return rows[0][node.slice(1, -1)];
    if (!node?.field || !(node.field in rows[0])) return node;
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

// Shows the rows, without the columns that are empty.
function list(section, headings, rows) {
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
      cell.textContent = text;
      cell.dataset.heading = heading;
      cell.classList.toggle("long", text.length > 24);
    });
  }
}

async function show(part) {
  const chosen = part.menus.map(choice);
  const split = sets[menu("inputs").selectedIndex];
  const pack = part.views.find(([key]) => key.every((each, at) => each === chosen[at]))?.[1];
  const rows = (pack ? await unpacked(pack) : []).filter(row => split === undefined || row.split === split);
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
    list(section, part.headings, rows);
    offer(section, part.name, () => view, () => csvFile(rows));
  }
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
  });
}

for (const name of [...Object.values(MENU_OF), "inputs"]) {
  menu(name).addEventListener("change", () => choose({ [name]: menu(name).value }));
}
document.querySelector("#subjects .chart")?.addEventListener("click", ({ target, pointerType }) => {
  const { model_a, model_b } = target.__data__?.datum ?? {};
  if (model_a === undefined) return;
  const labels = [`${model_a} and ${model_b}`, `${model_b} and ${model_a}`];
  choose({ pair: [...menu("pair")].find(option => labels.includes(option.value)).value, from: model_a });
  if (pointerType !== "touch") goTo("profile"); // a tap is also the only way to see the cell's value
});
choose();
