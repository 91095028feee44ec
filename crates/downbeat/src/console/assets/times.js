// The server writes times in UTC. This shows them in the viewer's zone, unless they prefer UTC.

const ownZone = Intl.DateTimeFormat().resolvedOptions().timeZone;
const zone = () => (localStorage.getItem("downbeat.utc") ? "UTC" : ownZone);

const clock = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const fields = { weekday: "short", day: "numeric", month: "short", year: "numeric", second: "2-digit", ...clock };

/** Fills the element's `data-local` pattern, such as `hour:minute`, from its `data-time` or `datetime`. */
function localize(element, format) {
  const time = new Date(element.dataset.time ?? element.dateTime);
  const parts = Object.fromEntries(format.formatToParts(time).map((part) => [part.type, part.value]));
  element.textContent = element.dataset.local.replace(/[a-z]+/g, (name) => parts[name]) + (element.dataset.then ?? "");
}

export function showTimes() {
  const format = new Intl.DateTimeFormat("en-US", { ...fields, timeZone: zone() });
  for (const element of document.querySelectorAll("[data-local]")) localize(element, format);
  for (const element of document.querySelectorAll("[data-zone]")) element.textContent = zone();
  // Forms send it along, since a date field has no zone of its own.
  for (const input of document.querySelectorAll("input[name=zone]")) input.value = zone();

  const button = document.querySelector("#switch-zone");
  button.hidden = ownZone === "UTC";
  button.textContent = `Switch to ${zone() === "UTC" ? ownZone : "UTC"}`;
}

export function switchZone() {
  localStorage.setItem("downbeat.utc", zone() === "UTC" ? "" : "yes");
  showTimes();
}
