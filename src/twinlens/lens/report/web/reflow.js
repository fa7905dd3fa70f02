// Laying out a Vega-Lite chart for a narrow screen: fewer panels in a row, and legends on top.
"use strict";

const AXIS_ROOM = 60;
const PANEL_GAP = 20;
const NARROWEST_PANEL = 110;
const SMALLEST_STEP = 11;
const SQUEEZED = 0.85; // how much of its width a panel may keep, to fit one more in the row

function partsOf(node) {
  return node.spec ? [node.spec] : (node.layer ?? node.concat ?? node.hconcat ?? node.vconcat ?? []);
}

function rowsOf(node, spec) {
  return node.data?.values ?? spec.datasets?.[node.data?.name];
}

// A panel whose width comes from its data is taken to need a row of its own.
function panelWidth(node) {
  if (typeof node.width === "number") return node.width;
  const parts = partsOf(node);
  return parts.length && !node.width ? Math.max(...parts.map(panelWidth)) : Infinity;
}

function columnsIn(room, node) {
  const width = SQUEEZED * panelWidth(node) + PANEL_GAP;
  return Math.max(1, Math.floor((room - AXIS_ROOM) / width));
}

// A grid of rows and columns becomes one run of panels, each named by both.
// A field called NAME_number gives the order of the field NAME.
function runOfPanels({ row, column }, rows) {
  const [down, across] = [row, column].map(({ field }) =>
    [...new Set(rows.map(each => each[field]))].sort((a, b) => (a < b ? -1 : 1)),
  );
  for (const each of rows) {
    const names = [row, column].map(({ field }) => each[field.replace(/_number$/, "")]);
    each.reflowed_panel = names.join("\n");
    each.reflowed_place = down.indexOf(each[row.field]) * across.length + across.indexOf(each[column.field]);
  }
  return {
    field: "reflowed_panel",
    type: "nominal",
    sort: { field: "reflowed_place", op: "min" },
    header: { labelExpr: "split(datum.label, '\\n')", labelPadding: 4 },
  };
}

function wrap(node, spec, room, inherited) {
  const rows = rowsOf(node, spec) ?? inherited;
  if (node.hconcat) {
    node.concat = node.hconcat;
    delete node.hconcat;
  }
  if (node.concat) {
    node.columns = Math.min(node.columns ?? Infinity, columnsIn(room - AXIS_ROOM, node));
  }
  if (node.facet) {
    const { row, column } = node.facet;
    node.facet = row && column ? runOfPanels(node.facet, rows) : (row ?? column ?? node.facet);
    node.columns = Math.min(node.columns ?? Infinity, columnsIn(room, node));
    node.resolve = { ...node.resolve, axis: { ...node.resolve?.axis, x: "independent" } };
  }
  for (const part of partsOf(node)) wrap(part, spec, room, rows);
}

// A copy of `spec` with as many panels in a row as `room` pixels can hold.
function reflowed(spec, room) {
  const copy = structuredClone(spec);
  wrap(copy, copy, room);
  copy.config ??= {};
  copy.config.legend = {
    ...copy.config.legend,
    orient: "top",
    columns: 2,
    layout: { top: { direction: "vertical", margin: 8, bounds: "full" } },
  };
  return copy;
}

// Makes each panel narrower, so that a chart of `width` pixels comes nearer to `room`.
function squeeze(node, width, room, columns = 1) {
  if (typeof node.width === "number") {
    const narrower = node.width - (width - room) / columns;
    node.width = Math.floor(Math.max(narrower, Math.min(node.width, NARROWEST_PANEL)));
  } else if (node.width?.step > SMALLEST_STEP) {
    const step = Math.max(SMALLEST_STEP, Math.floor((node.width.step * (room - AXIS_ROOM)) / width));
    if (node.height?.step === node.width.step) node.height = { step };
    node.width = { step };
  }
  for (const part of partsOf(node)) squeeze(part, width, room, node.columns ?? columns);
}
