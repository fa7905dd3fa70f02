// Reading a view's rows from a pack. packs.py writes the packs, and describes their format.
"use strict";

const powerOfTen = exponent => Number(`1e${exponent}`); // `10 ** exponent` need not be exact

async function inflated(pack) {
  const deflated = Uint8Array.from(atob(pack), character => character.charCodeAt(0));
  const stream = new Blob([deflated]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function unpacked(pack, first, count) {
  const bytes = await inflated(pack);
  const lineEnd = bytes.indexOf("\n".charCodeAt(0));
  const { length, columns } = JSON.parse(new TextDecoder().decode(bytes.subarray(0, lineEnd)));
  const planes = bytes.subarray(lineEnd + 1);
  const float = new DataView(new ArrayBuffer(8));

  function cell(name, place) {
    const { cells, start, decimals, from_score } = columns[name];
    if (cells) return cells[place % cells.length];
    for (let byte = 0; byte < 8; byte++) float.setUint8(byte, planes[start + byte * length + place]);
    const number = float.getFloat64(0, true);
    if (!Number.isFinite(number)) return null;
    if (!from_score) return number / powerOfTen(decimals ?? 0);
    const scale = powerOfTen(cell("decimals", place));
    return (Math.floor((cell("value", place) ?? 0) * scale) + number) / scale;
  }

  const names = Object.keys(columns);
  return Array.from({ length: count }, (_, row) =>
    Object.fromEntries(names.map(name => [name, cell(name, first + row)])),
  );
}
