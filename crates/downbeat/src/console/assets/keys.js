// Shortcuts: `/` searches, `j` and `k` walk the rows, and `g` then a section's first letter goes there.

let previousKey = "";

function walkRows(step) {
  const links = [...document.querySelectorAll("main tbody tr")].map((row) => row.querySelector("a")).filter(Boolean);
  const current = links.findIndex((link) => link.closest("tr").contains(document.activeElement));
  links[Math.max(0, current + step)]?.focus();
}

export function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, textarea, select")) return;
  if (previousKey === "g") {
    [...document.querySelectorAll(".sections a")].find((link) => link.text[0].toLowerCase() === event.key)?.click();
  } else if (event.key === "/") {
    event.preventDefault();
    document.querySelector(".find input")?.focus();
  } else if (event.key === "j" || event.key === "k") {
    walkRows(event.key === "j" ? 1 : -1);
  }
  previousKey = event.key;
}
