// The charts that a comparison's menus choose, as Vega-Lite.
// A user's names reach a chart as data or as titles, never inside an expression.
"use strict";

const comparison = JSON.parse(document.getElementById("explorer-data").textContent);
const look = comparison.look;
const [SCORE, FLOOR, NO_SCORE] = ["Score", "Floor (rows shuffled)", "No score"];
const INTERVAL = "95% interval";

function distinct(rows, field) {
  return [...new Set(rows.map(row => row[field]))];
}

function groupsOf(rows, keyOf) {
  const groups = new Map();
  for (const row of rows) {
    const key = JSON.stringify(keyOf(row));
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(row);
  }
  return [...groups.values()];
}

function anyHas(rows, field) {
  return rows.some(row => (row[field] ?? "") !== "");
}

function numberText(value) {
  if (value === null || value === undefined) return "";
  return value !== 0 && Math.abs(value) < 0.0001 ? value.toPrecision(3) : value.toFixed(4);
}

function intervalText(row) {
  return row.low === null ? "none" : `${numberText(row.low)} to ${numberText(row.high)}`;
}

function on(split) {
  return split ? ` on ${split}` : "";
}

// The row with its tooltip, which lacks the lines that are empty, and words for a screen reader.
function withTooltip(row, lines) {
  const filled = Object.entries(lines).filter(([, text]) => text !== "");
  const said = filled.map(([heading, text]) => `${heading}: ${text}`).join("; ");
  return { ...row, tooltip: Object.fromEntries(filled), said };
}

function scoreMark(row) {
  return withTooltip(row, {
    A: `${row.model_a} / ${row.component_a}`,
    B: `${row.model_b} / ${row.component_b}`,
    Inputs: row.split,
    [SCORE]: numberText(row.value) || "none",
    [INTERVAL]: intervalText(row),
    Floor: numberText(row.floor),
    "Adjusted p": numberText(row.p_adjusted),
    Note: row.note,
  });
}

const DESCRIBED = { tooltip: { field: "tooltip" }, description: { field: "said" } };

function styled(chart) {
  const scale = { invalid: { color: { value: look.missing } } };
  return { ...chart, config: { ...look.config, scale } };
}

function sideBySide(panels) {
  const shared = { color: "shared", opacity: "shared", shape: "shared", strokeDash: "shared" };
  return styled({ concat: panels, columns: Math.min(2, panels.length), resolve: { scale: shared } });
}

function namedAxis(field, domain, title, axis = {}) {
  return { field, type: "nominal", title, scale: { domain }, axis: { labelLimit: 260, ...axis } };
}

function scoreAxis(field, title, domain) {
  return { field, type: "quantitative", title, scale: { domain, zero: false, nice: false, padding: 10 } };
}

// Each of `names` keeps its colour, and the legend lists only those that `rows` have.
function colours(field, title, names, rows, { ordered = false } = {}) {
  const few = !ordered && names.length <= look.categories.length;
  const scale = { domain: names, ...(few ? { range: look.categories } : { scheme: "viridis" }) };
  const legend = { values: distinct(rows, field), symbolLimit: 0, labelLimit: 300 };
  return { field, type: "nominal", title, scale, legend };
}

function heatMap(rows, measure, y, x, title) {
  const longest = Math.max(x.scale.domain.length, y.scale.domain.length);
  const step = Math.max(12, Math.min(40, Math.floor(360 / longest)));
  const scale = { scheme: "viridis", reverse: measure.distance, domain: measure.colours };
  const color = { field: "value", type: "quantitative", title: measure.name, scale };
  const encoding = { x, y, color, ...DESCRIBED };
  if (rows.some(row => row.value === null)) {
    // An encoding that changes nothing, for the sake of its legend.
    encoding.opacity = {
      field: "state",
      type: "nominal",
      scale: { domain: [SCORE, NO_SCORE], range: [1, 1] },
      legend: { title: null, values: [NO_SCORE], symbolType: "square", symbolFillColor: look.missing },
    };
  }
  const state = row => (row.value === null ? NO_SCORE : SCORE);
  const values = rows.map(row => ({ ...scoreMark(row), state: state(row) }));
  const mark = { type: "rect", invalid: "show" };
  return { title: title || undefined, data: { values }, width: { step }, height: { step }, mark, encoding };
}

// A panel for each set of inputs, and for each direction of a measure that is not symmetric.
function layersChart(rows, measure) {
  const panels = groupsOf(rows, row => [row.model_a, row.split]).map(own => {
    const { model_a, model_b, split } = own[0];
    const y = namedAxis("component_a", distinct(own, "component_a"), model_a);
    const x = namedAxis("component_b", distinct(own, "component_b"), model_b, { labelAngle: -90 });
    return heatMap(own, measure, y, x, split);
  });
  return sideBySide(panels);
}

function subjectsChart(rows, measure) {
  const swapped = row => ({ ...row, model_a: row.model_b, model_b: row.model_a });
  const cells = measure.symmetric ? [...rows, ...rows.map(swapped)] : rows;
  const among = field => {
    const scored = distinct(cells, field);
    return comparison.subjects.filter(name => scored.includes(name));
  };
  const y = namedAxis("model_a", among("model_a"), "Subject A");
  const x = namedAxis("model_b", among("model_b"), "Subject B", { labelAngle: -90 });
  const sets = groupsOf(cells, row => row.split);
  return sideBySide(sets.map(own => heatMap(own, measure, y, x, own[0].split)));
}

function profilePanel(rows, measure, sets) {
  const x = field => scoreAxis(field, measure.name, measure.axis);
  const shapes = anyHas(rows, "floor") ? [SCORE, FLOOR] : [SCORE];
  const labelled = label => [{ calculate: JSON.stringify(label), as: "key" }];
  const key = (domain, range, legend) => ({
    field: "key",
    type: "nominal",
    scale: { domain, range },
    legend: { title: null, ...legend },
  });
  const points = (field, label) => ({
    transform: labelled(label),
    mark: { type: "point", color: look.ink, filled: true, size: 45, opacity: 1 },
    encoding: { x: x(field), shape: key(shapes, ["circle", look.tick], { symbolFillColor: look.ink }) },
  });
  const layer = anyHas(rows, "floor") ? [points("floor", FLOOR)] : [];
  if (anyHas(rows, "low")) {
    const legend = { symbolType: "stroke", symbolStrokeColor: look.ink, symbolSize: 300 };
    layer.push({
      transform: labelled(INTERVAL),
      mark: { type: "rule", color: look.ink },
      encoding: { x: x("low"), x2: { field: "high" }, strokeDash: key([INTERVAL], [[1, 0]], legend) },
    });
  }
  layer.push(points("value", SCORE));

  const { model_a, model_b } = rows[0];
  const layers = distinct(rows, "component_a");
  const encoding = { y: namedAxis("component_a", layers, null, { grid: true }), ...DESCRIBED };
  if (sets.length > 1) {
    encoding.color = colours("split", "Inputs", comparison.sets, rows);
    encoding.yOffset = { field: "split", type: "nominal", scale: { domain: sets } };
  }
  return {
    title: { text: [model_a, `against ${model_b}`], fontSize: 12 },
    data: { values: rows.map(scoreMark) },
    width: 340,
    height: layers.length * Math.max(18, 11 * sets.length),
    encoding,
    layer,
  };
}

function profileChart(rows, measure) {
  const directions = groupsOf(rows, row => row.model_a);
  return sideBySide(directions.map(own => profilePanel(own, measure, distinct(rows, "split"))));
}

// `rows` have a `place` along the series.
function seriesChart(rows, measure) {
  const places = distinct(rows, "place");
  const layers = measure.layers.map(layer => layer.name);
  const panels = groupsOf(rows, row => row.split).map(own => ({
    title: own[0].split || undefined,
    data: { values: own.map(scoreMark) },
    width: Math.max(340, 14 * places.length),
    height: 260,
    mark: { type: "line", point: true },
    encoding: {
      x: namedAxis("place", places, measure.series.title, { labelAngle: -90, labelOverlap: true }),
      y: scoreAxis("value", measure.name, extentOf(rows, "value")),
      color: colours("component_a", "Layer", layers, rows, { ordered: true }),
      ...DESCRIBED,
    },
  }));
  return sideBySide(panels);
}

function extentOf(rows, field) {
  const values = rows.map(row => row[field]).sort((first, second) => first - second);
  return [values[0], values.at(-1)];
}

// Each of `points` is a score inside, with the same pair's score of behaviour beside it.
function linkChart(points) {
  const mark = point =>
    withTooltip(point, {
      Pair: `${point.model_a} and ${point.model_b}`,
      Inside: numberText(point.value),
      [`Inside, ${INTERVAL}`]: intervalText(point),
      Behaviour: numberText(point.behaviour_value),
      [`Behaviour, ${INTERVAL}`]: intervalText({ low: point.behaviour_low, high: point.behaviour_high }),
    });
  const panels = groupsOf(points, point => point.behaviour_split).map(own => {
    const { measure, component_a, split, behaviour, behaviour_split } = own[0];
    const x = scoreAxis("value", `${measure} of ${component_a}${on(split)}`, extentOf(points, "value"));
    const y = scoreAxis("behaviour_value", behaviour + on(behaviour_split), extentOf(points, "behaviour_value"));
    return {
      data: { values: own.map(mark) },
      width: 320,
      height: 240,
      mark: { type: "circle", size: 45, color: look.categories[0], opacity: 0.75 },
      encoding: { x: { ...x, axis: { tickCount: 5 } }, y, ...DESCRIBED },
    };
  });
  return sideBySide(panels);
}

function partingChart(rows) {
  const kinds = { total: "Running total", part: "This part alone" };
  const marks = rows.map(row =>
    withTooltip(
      { ...row, label: kinds[row.kind] },
      {
        From: `${row.model_a} / ${row.component_a}`,
        Into: `${row.model_b} / ${row.component_b}`,
        Share: numberText(row.share),
        Disagreements: row.disagreements,
      },
    ),
  );
  const panels = groupsOf(marks, row => [row.measure, row.model_a, row.split]).map(own => {
    const { measure, model_a, model_b, split } = own[0];
    const isLast = name => Number(name === comparison.readout);
    const order = distinct(own, "component_b").sort((first, second) => isLast(first) - isLast(second));
    const oneEach = order.length === own.length;
    const line = { mark: "line", transform: [{ filter: { field: "kind", equal: "total" } }] };
    return {
      title: { text: [`${measure} ${model_a}`, `into ${model_b}${on(split)}`], fontSize: 12 },
      data: { values: own },
      width: Math.max(240, 14 * order.length),
      height: 190,
      encoding: {
        x: namedAxis("component_b", order, "Layer put in", { labelAngle: -90 }),
        y: scoreAxis("share", "Share of disagreements turned", [0, 1]),
        color: colours("label", null, Object.values(kinds), marks),
        ...DESCRIBED,
      },
      layer: [...(oneEach ? [line] : []), { mark: { type: "circle", size: 50, opacity: 1 } }],
    };
  });
  return sideBySide(panels);
}
