// Keys, forms, and keeping a page true to what the server has. Every page also works without this.
"use strict";

const main = document.querySelector("main");
const PATIENCE = 20000;

// Keys

function moveAlongRows(by) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const at = rows.indexOf(document.activeElement);
  rows[at < 0 ? 0 : at + by]?.focus();
}

// A panel's script may take a key over, by cancelling the event "shortcut".
function press(target, event) {
  if (!target.dispatchEvent(new CustomEvent("shortcut", { cancelable: true, detail: event }))) return;
  if (target.matches("input")) target.focus();
  else target.click();
}

document.addEventListener("keydown", (event) => {
  const field = event.target.closest("input, textarea, select");
  if (field) {
    if (event.key === "Escape" && !event.isComposing) {
      event.preventDefault(); // The browser would empty a search field.
      field.blur();
    }
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      if (!event.repeat) field.form.requestSubmit(field.form.querySelector("[data-default]"));
    }
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const target = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === event.key);
  if (target) press(target, event);
  else if (event.key === "j" || event.key === "k") moveAlongRows(event.key === "j" ? 1 : -1);
  else return;
  event.preventDefault();
});

// Following the server

function sayProblem(problem) {
  const notice = document.getElementById("lost");
  notice.hidden = !problem;
  notice.textContent = problem;
  for (const status of document.querySelectorAll(".working")) {
    status.dataset.text ??= status.textContent;
    status.textContent = problem ? "No answer has come." : status.dataset.text;
  }
}

async function fetchPage(address) {
  try {
    const reply = await fetch(address, { signal: AbortSignal.timeout(PATIENCE) });
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (reply.ok) return { page, problem: "" };
    const cause = (page.querySelector("#problem") ?? page.body).textContent;
    return { problem: `This page is out of date. ${cause}` };
  } catch {
    return { problem: "The viewer is not answering, so this page is out of date. Start `outrider view` again if it has stopped." };
  }
}

const shown = new Map([...main.querySelectorAll("[data-part]")].map((part) => [part.id, part.innerHTML]));

function replaceChangedParts(page, isAsked) {
  const selection = getSelection();
  for (const fresh of page.querySelectorAll("[data-part]")) {
    const part = document.getElementById(fresh.id);
    if (!part || shown.get(fresh.id) === fresh.innerHTML) continue;
    const focused = part.contains(document.activeElement) ? document.activeElement : null;
    if (focused?.matches("input")) continue;
    if (!isAsked && !selection.isCollapsed && part.contains(selection.anchorNode)) continue;
    shown.set(fresh.id, fresh.innerHTML);
    const chosen = fresh.value;
    part.replaceChildren(...fresh.childNodes);
    if (part.matches("select")) part.value = chosen;
    [...part.querySelectorAll("a")].find((link) => link.href === focused?.href)?.focus({ preventScroll: true });
  }
  main.dataset.live = page.querySelector("main").dataset.live;
}

// One refresh is under way at a time. A later one, or a form that is sent, takes its place.
let latest = 0;
let timer;

function refreshAfter(wait, ...how) {
  clearTimeout(timer);
  latest += 1;
  if (wait) timer = setTimeout(refresh, wait, latest, ...how);
}

async function refresh(turn, address = location.href, arrive = null) {
  if (document.hidden) return refreshAfter(250, address, arrive);
  const { page, problem } = await fetchPage(address);
  if (turn !== latest) return;
  if (page) {
    replaceChangedParts(page, Boolean(arrive));
    arrive?.();
  }
  sayProblem(problem);
  main.removeAttribute("aria-busy");
  if (page) refreshAfter(Number(main.dataset.live));
  else refreshAfter(3000, address, arrive);
}

refreshAfter(Number(main.dataset.live));

// Going back must show what is so now, and never a form as it was left or a decision sent again.
addEventListener("pageshow", (event) => event.persisted && location.reload());
let here = location.search;
addEventListener("popstate", () => location.search !== here && location.reload());
history.replaceState(null, "");

// Filters apply as they are changed. Each field that is changed adds one step to the history.

let lastChanged = null;
document.addEventListener("input", ({ target }) => {
  if (!target.form?.matches("[data-filter]")) return;
  const address = `${target.form.action}?${new URLSearchParams(new FormData(target.form))}`;
  main.setAttribute("aria-busy", "true");
  refreshAfter(target.matches("select") ? 1 : 250, address, () => {
    const isSameStep = target.name === lastChanged && !target.matches("select");
    history[isSameStep ? "replaceState" : "pushState"](null, "", address);
    [lastChanged, here] = [target.name, location.search];
  });
});

// What was typed is not left behind without a warning, and is sent once, to a viewer that is there.

let sending = null;
addEventListener("beforeunload", (event) => {
  if (sending !== "sent" && document.querySelector("[data-unsaved]")) event.preventDefault();
});

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post") return refreshAfter(0);
  if (sending === "cleared") return void (sending = "sent");
  event.preventDefault();
  if (sending) return;
  sending = "checking";
  const check = fetch("/static/icon.svg", { cache: "no-store", signal: AbortSignal.timeout(PATIENCE) });
  if (!(await check.then((reply) => reply.ok, () => false))) {
    sending = null;
    return sayProblem("Nothing was sent: the viewer is not answering. Start `outrider view` again, and then send this again.");
  }
  sending = "cleared";
  refreshAfter(0);
  form.requestSubmit(event.submitter);
  // The person may stop the page from loading.
  setTimeout(() => (sending = null), 5000);
});
