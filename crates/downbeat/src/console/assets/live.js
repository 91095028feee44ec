// Keeps a page whose `main` has `data-live` (in seconds) up to date, but never from under the viewer's hands.

import { showTimes } from "./times.js";

function isInUse(main) {
  return (
    main.querySelector(":focus, details[open], :popover-open") ||
    [...main.querySelectorAll("input")].some((input) => input.value !== input.defaultValue) ||
    !getSelection().isCollapsed
  );
}

async function refresh(main) {
  const reply = await fetch(location.href);
  if (reply.redirected) return location.reload();
  if (!reply.ok) throw new Error(reply.statusText);
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").querySelector("main");
  if (isInUse(main)) return;
  main.replaceWith(fresh);
  showTimes();
}

export async function keepFresh() {
  const stale = document.querySelector("#stale");
  const main = () => document.querySelector("main");
  while (main().dataset.live) {
    await new Promise((resolve) => setTimeout(resolve, main().dataset.live * 1000));
    if (document.hidden || isInUse(main())) continue;
    try {
      await refresh(main());
      stale.hidden = true;
    } catch {
      stale.hidden = false;
    }
  }
}
