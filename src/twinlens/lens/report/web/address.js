// Keeping the menus' choices in the page's address, so that sending it sends the view.
"use strict";

let address = location.hash;

function remembered(name) {
  return new URLSearchParams(address.slice(1)).get(name);
}

function remember(choices) {
  const all = new URLSearchParams(address.includes("=") ? address.slice(1) : "");
  for (const [name, value] of Object.entries(choices)) all.set(name, value);
  history.replaceState(null, "", `#${all}`);
  address = location.hash;
}

function goTo(id) {
  const target = document.getElementById(id);
  if (target?.matches("details")) target.open = true;
  target?.scrollIntoView();
}

// A link within the page would otherwise replace the choices.
addEventListener("click", event => {
  const link = event.target.closest("a[href^='#']");
  if (!link) return;
  event.preventDefault();
  goTo(link.getAttribute("href").slice(1));
});

addEventListener("hashchange", () => location.reload());
