// Opening the tables that `packed` in explorer.py makes.
"use strict";

async function unpacked(pack) {
  if (!pack) return [];
  const bytes = Uint8Array.from(atob(pack), character => character.charCodeAt(0));
  const inflated = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const { length, decimals, columns } = await new Response(inflated).json();
  const named = Object.entries(columns);
  return Array.from({ length }, (_, place) => {
    const row = {};
    for (const [name, cells] of named) row[name] = cells[cells.length === 1 ? 0 : place];
    if (decimals !== null) restoreScores(row, decimals);
    return row;
  });
}

function restoreScores(row, decimals) {
  for (const end of ["low", "high"]) {
    if (row[end] !== null) row[end] += row.value;
  }
  for (const name of ["value", "low", "high", "floor"]) {
    if (row[name] !== null) row[name] /= 10 ** decimals;
  }
}
