// Deciding on questions, and offering files in Ask. It runs after viewer.js, whose `fetchPage` it uses.
"use strict";

// Whatever is typed next must reach the question, where "a" and "d" are only letters.
function startMending(details) {
  details.open = true;
  details.querySelector("textarea").focus();
}

const mend = document.querySelector(".mend summary");
mend?.addEventListener("shortcut", (event) => {
  event.preventDefault();
  startMending(mend.parentElement);
});
mend?.addEventListener("click", (event) => {
  if (mend.parentElement.open && event.detail < 2) return;
  event.preventDefault();
  startMending(mend.parentElement);
});

// The style sheet holds a new question's buttons from the pointer for a moment. A key waits as long, if it
// is the one that led here.
const lastKey = sessionStorage.getItem("key");
sessionStorage.removeItem("key");
const isBounce = (event, button) => event.repeat || (event.key === lastKey && button.getAnimations().length > 0);

for (const button of document.querySelectorAll("[name=verdict]")) {
  button.addEventListener("shortcut", (event) => {
    if (isBounce(event.detail, button) || document.querySelector("#keys:popover-open")) event.preventDefault();
    else sessionStorage.setItem("key", event.detail.key);
  });
}

// A double click may be slower than the hold, and the system still counts it as one.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("[name=verdict]")) event.preventDefault();
});

document.addEventListener("input", ({ target }) => target.closest(".deciding")?.setAttribute("data-unsaved", ""));

// A long list of files holds only those that fit what has been typed.
document.addEventListener("input", async ({ target }) => {
  if (!target.list?.matches("[data-partial]")) return;
  const typed = target.value;
  const { page } = await fetchPage(`${target.form.action}?${new URLSearchParams({ like: typed })}`);
  if (page && typed === target.value) target.list.replaceChildren(...page.getElementById(target.list.id).children);
});
