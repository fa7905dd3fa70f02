// The page's address and history. The address keeps the menus' choices, so sending it sends the view.
"use strict";

let address = location.hash;

// The history entries of one reading share this. An address that is typed in starts another.
const reading = history.state?.reading ?? Math.random();
history.replaceState({ reading }, "");

function remembered(name) {
  return new URLSearchParams(address.slice(1)).get(name);
}

function remember(choices) {
  const all = new URLSearchParams(address.includes("=") ? address.slice(1) : "");
  for (const [name, value] of Object.entries(choices)) all.set(name, value);
  history.replaceState({ reading }, "", `#${all}`);
  address = location.hash;
}

function goTo(id) {
  const target = document.getElementById(id);
  if (target?.matches("details")) target.open = true;
  target?.scrollIntoView();
}

// A link within the page would replace the choices in the address. It gets a history entry with the
// same address instead, so that Back returns to where the reader was.
addEventListener("click", event => {
  const link = event.target.closest("a[href^='#']");
  if (!link) return;
  event.preventDefault();
  history.pushState({ reading }, "");
  goTo(link.getAttribute("href").slice(1));
});

// Back and Forward move within the page, and leave the menus as they are.
addEventListener("popstate", ({ state }) => {
  if (state?.reading === reading && location.hash !== address) history.replaceState(state, "", address);
});

addEventListener("hashchange", () => {
  if (location.hash !== address) location.reload();
});
