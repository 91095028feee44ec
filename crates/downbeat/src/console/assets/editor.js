// Has the server check the definition as it is typed, and shows what it says beside it.

import { showTimes } from "./times.js";

const PAUSE_MS = 250;

function goTo(source, line, column) {
  const before = source.value.split("\n").slice(0, line - 1);
  const offset = before.reduce((sum, text) => sum + text.length + 1, column - 1);
  source.setSelectionRange(offset, offset);
  source.focus();
}

export function startEditor(form) {
  const { source } = form.elements;
  const verdict = form.querySelector("#verdict");
  let timer;
  let request;

  async function check() {
    request?.abort();
    request = new AbortController();
    const { signal } = request;
    try {
      const reply = await fetch("/editor/check", {
        method: "POST",
        body: new URLSearchParams(new FormData(form)),
        signal,
      });
      const page = new DOMParser().parseFromString(await reply.text(), "text/html");
      if (reply.redirected) throw new Error("you are signed out. Sign in from another tab to keep this text");
      verdict.replaceChildren(...page.querySelector(reply.ok ? "body" : ".findings").childNodes);
      showTimes();
    } catch (error) {
      if (!signal.aborted) verdict.textContent = `This could not be checked: ${error.message}.`;
    }
  }

  source.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(check, PAUSE_MS);
  });
  source.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.querySelector("#save")?.click();
  });
  verdict.addEventListener("click", ({ target }) => {
    if (target.dataset.line) goTo(source, Number(target.dataset.line), Number(target.dataset.column));
  });
  form.querySelector("#check").hidden = true;
}
