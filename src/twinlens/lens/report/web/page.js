// What every page does once it has loaded.
"use strict";

for (const script of document.querySelectorAll(".listing > script")) {
  const section = script.parentElement;
  const title = section.querySelector("summary").textContent;
  offer(section, title.toLowerCase(), () => ({}), () => csvFile(JSON.parse(script.textContent)));
}

inTurn(() => {}); // a page without figures is drawn too
const specs = JSON.parse(document.getElementById("specs").textContent);
for (const [name, spec] of Object.entries(specs)) inTurn(() => draw(name, spec));

let resizing;
addEventListener("resize", () => {
  clearTimeout(resizing);
  resizing = setTimeout(() => inTurn(refit), 200);
});
