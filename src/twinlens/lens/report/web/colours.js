// Fitting a heat map's colours to the scores in view, so that close scores can be told apart.
"use strict";

const SAME_SCORE = 1e-11; // as ROUNDING in digits.py
const LEAST_GAP = 1e-7; // a smaller distance from 1 is lost in single precision
const GAP = "shown gap";

// Whether most scores would lie in the top tenth of a linear scale that ends at 1.
function crowdNearOne(ascending) {
  const [lowest, median, highest] = [0, Math.floor((ascending.length - 1) / 2), -1].map(place => ascending.at(place));
  return highest <= 1 + LEAST_GAP && 1 - lowest > 10 * Math.max(1 - median, LEAST_GAP);
}

// Colours by the logarithm of each score's distance from 1. The legend still gives the scores.
function logarithmic(colour, rows, lowest, highest) {
  const [widest, narrowest] = [1 - lowest, Math.max(1 - highest, LEAST_GAP)];
  for (const row of rows) row[GAP] = row.value === null ? null : Math.max(1 - row.value, narrowest);
  return {
    ...colour,
    field: GAP,
    title: [colour.title, "(log scale)"],
    scale: { ...colour.scale, type: "log", domain: [widest, narrowest] },
    legend: {
      values: [0, 0.5, 1].map(share => widest * (narrowest / widest) ** share),
      labelExpr: "format(1 - datum.value, '.' + max(2, 1 - floor(log(datum.value) / LN10)) + 'f')",
    },
  };
}

// `colour` is a Vega-Lite encoding of the rows' scores. Its scale is reversed if they are distances.
function fittedColour(colour, rows) {
  const scores = rows.map(row => row.value).filter(value => value !== null);
  scores.sort((a, b) => a - b);
  const [lowest, highest] = [scores[0], scores.at(-1)];
  if (highest - lowest <= SAME_SCORE) return colour;
  if (!colour.scale.reverse && crowdNearOne(scores)) return logarithmic(colour, rows, lowest, highest);
  const gaps = [highest - lowest, Math.abs(1 - highest)].filter(gap => gap > SAME_SCORE);
  const decimals = Math.max(2, 1 - Math.floor(Math.log10(Math.min(...gaps))));
  return {
    ...colour,
    scale: { ...colour.scale, domain: [lowest, highest] },
    legend: { values: [lowest, (lowest + highest) / 2, highest], format: `.${decimals}f` },
  };
}
