// Keys, and refreshing a page that is still changing. Every page also works without this.
"use strict";

function moveAlongRows(by) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const at = rows.indexOf(document.activeElement);
  rows[at < 0 ? 0 : at + by]?.focus();
}

function press(target) {
  if (target.matches("input")) return target.focus();
  target.click();
  if (target.matches("summary")) target.parentElement.querySelector("textarea")?.focus();
}

document.addEventListener("keydown", (event) => {
  const field = event.target.closest("input, textarea, select");
  if (field) {
    if (event.key === "Escape") field.blur();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) field.form.requestSubmit();
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const target = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === event.key);
  // A key that is held down must not pass one verdict after another.
  if (target && !(event.repeat && target.matches("button"))) press(target);
  else if (event.key === "j" || event.key === "k") moveAlongRows(event.key === "j" ? 1 : -1);
  else return;
  event.preventDefault();
});

// Arrow keys change a closed list at each press, so only a choice made by pointer sends the form.
let usingPointer = false;
document.addEventListener("pointerdown", () => (usingPointer = true));
document.addEventListener("keydown", () => (usingPointer = false));
document.addEventListener("change", ({ target }) => {
  if (usingPointer && target.matches("[data-submit-on-change] select")) target.form.requestSubmit();
});

// What was typed into a question is saved by Accept too, and is not left behind without a warning.
const unsaved = () => document.querySelector("[data-unsaved]");
document.addEventListener("input", ({ target }) => target.closest(".fields")?.setAttribute("data-unsaved", ""));
document.addEventListener("submit", (event) => {
  if (event.submitter?.value !== "accepted" || !unsaved()) return unsaved()?.removeAttribute("data-unsaved");
  event.preventDefault();
  unsaved().closest("details").open = true;
  unsaved().requestSubmit();
});
addEventListener("beforeunload", (event) => unsaved() && event.preventDefault());

const main = document.querySelector("main");
const shown = new Map([...main.querySelectorAll("[data-part]")].map((part) => [part.id, part.innerHTML]));

function replaceChangedParts(page) {
  for (const fresh of page.querySelectorAll("[data-part]")) {
    const part = document.getElementById(fresh.id);
    if (!part || shown.get(fresh.id) === fresh.innerHTML) continue;
    const selection = getSelection();
    if (!selection.isCollapsed && part.contains(selection.anchorNode)) continue;
    const focused = part.contains(document.activeElement) && document.activeElement.href;
    shown.set(fresh.id, fresh.innerHTML);
    part.replaceChildren(...fresh.childNodes);
    [...part.querySelectorAll("a")].find((link) => link.href === focused)?.focus({ preventScroll: true });
  }
}

async function keepUp() {
  let wait = Number(main.dataset.live);
  while (wait) {
    await new Promise((resume) => setTimeout(resume, wait));
    if (document.hidden) continue;
    const reply = await fetch(location.href).catch(() => null);
    const text = reply?.ok && (await reply.text().catch(() => null));
    if (!text) {
      wait = Math.min(2 * wait, 30000);
      continue;
    }
    const page = new DOMParser().parseFromString(text, "text/html");
    replaceChangedParts(page);
    wait = Number(page.querySelector("main").dataset.live);
  }
}

keepUp();
