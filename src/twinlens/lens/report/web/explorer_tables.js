// The tables that a comparison's menus choose.
"use strict";

const SCORE_COLUMNS = {
  Inputs: row => row.split,
  Score: row => numberText(row.value) || "none",
  [INTERVAL]: row => (row.low === null ? "" : intervalText(row)),
  Floor: row => numberText(row.floor),
  Calibrated: row => numberText(row.calibrated),
  "Adjusted p": row => numberText(row.p_adjusted),
  Note: row => row.note,
};

// For each table, from its headings to the text of a row's cell.
const COLUMNS = {
  matches: {
    Layer: row => `${row.model_a} / ${row.component_a}`,
    "Best match": row => `${row.model_b} / ${row.component_b}`,
    ...SCORE_COLUMNS,
  },
  outputs: {
    Measure: row => row.measure,
    Subjects: row => `${row.model_a} and ${row.model_b}`,
    ...SCORE_COLUMNS,
  },
  disagreements: {
    Inputs: row => row.split,
    Example: row => row.example,
    Input: row => row.input,
    Differing: row => numberText(row.differing),
    Gap: row => numberText(row.gap),
    Position: row => row.position,
    "One predicts": row => `${row.model_a}: ${row.prediction_a}`,
    "The other predicts": row => `${row.model_b}: ${row.prediction_b}`,
  },
  links: {
    Inside: row => row.component + on(row.split),
    Behaviour: row => row.behaviour + on(row.behaviour_split),
    ρ: row => numberText(row.correlation),
    [INTERVAL]: SCORE_COLUMNS[INTERVAL],
    p: row => numberText(row.p_value),
    "Adjusted p": row => numberText(row.p_adjusted),
    Note: row => row.note,
  },
};

const LONG_TEXT = 24;

// Shows `rows` without the columns that are empty, or hides the table if there are none.
function list(id, rows, name) {
  const section = document.getElementById(id);
  const columns = Object.entries(COLUMNS[id])
    .map(([heading, textOf]) => ({ heading, texts: rows.map(row => String(textOf(row) ?? "")) }))
    .filter(column => column.texts.some(Boolean));
  const [head, body] = section.querySelectorAll("thead, tbody");
  head.replaceChildren();
  body.replaceChildren();
  const headings = head.insertRow();
  const lines = rows.map(() => body.insertRow());
  for (const { heading, texts } of columns) {
    headings.appendChild(document.createElement("th")).textContent = heading;
    texts.forEach((text, place) => {
      const cell = lines[place].insertCell();
      cell.textContent = text;
      cell.dataset.heading = heading;
      cell.classList.toggle("long", text.length > LONG_TEXT);
    });
  }
  section.hidden = !rows.length;
  offer(section, name, () => csvFile(rows));
}
