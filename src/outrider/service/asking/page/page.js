// Text from documents, models and people reaches the page only as text nodes, never as markup.
const $ = (selector, root = document) => root.querySelector(selector);
const copyOf = (id) => $(`template#${id}`).content.cloneNode(true);
const composer = $("#composer"), fields = composer.elements;
const MOST_EARLIER = 20, SHORT_ANSWER = 80;

// Each is {question, within, each}, then {answer} or {rows, csv}, and any {verdict}. Only this tab has them.
let exchanges = JSON.parse(sessionStorage.getItem("exchanges") ?? "[]");
let running = null, hasDocuments = false;

class Refusal extends Error {}

function show(element, text) {
  element.textContent = text;
  element.hidden = !text;
}

function remember() {
  const ended = exchanges.filter((each) => each.answer || each.rows);
  // A long table may not fit. It then lasts until the page is loaded again.
  for (const kept of [ended, ended.filter((each) => !each.rows).slice(-MOST_EARLIER), []]) {
    try { return sessionStorage.setItem("exchanges", JSON.stringify(kept)); } catch { continue; }
  }
}

async function request(path, body, signal) {
  const token = localStorage.getItem("token");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const reply = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  if (reply.ok) return reply;
  if (reply.status === 401) {
    askForToken(token && "That token is not the right one.");
    throw Object.assign(new Refusal("Enter the token, and ask again."), { needsToken: true });
  }
  const refusal = await reply.json().catch(() => ({}));
  throw new Refusal(refusal.detail ?? refusal.error?.message ?? `The server answered ${reply.status}.`);
}

// The quotes of a long list would not fit in a request.
const toSendBack = (answer) => answer.is_list ? { ...answer, citations: answer.citations.map((each) => ({ ...each, quote: "" })) } : answer;

function explain(error) {
  if (error.name === "AbortError") return "You stopped this question.";
  return error instanceof Refusal ? error.message : "The server can't be reached just now.";
}

async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done;) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

// Showing an exchange

function addExchange(exchange) {
  const item = copyOf("exchange").firstElementChild;
  $(".question", item).textContent = exchange.question;
  $("#exchanges").append(item);
  $("#welcome").hidden = true;
  $("#restart").hidden = false;
  return item;
}

function showSteps(item, calls) {
  const steps = $(".steps", item);
  steps.hidden = !calls.length;
  $("summary", steps).textContent = calls.length === 1 ? "1 step" : `${calls.length} steps`;
  $("ol", steps).replaceChildren(...calls.map((call) => {
    const given = Object.entries(call.arguments).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
    return Object.assign(document.createElement("li"), { textContent: `${call.name}(${given.join(", ")})` });
  }));
}

function quoted(citation, words) {
  const figure = copyOf("citation"), quote = citation.quote;
  const pattern = words.trim().split(/\s+/).map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("\\s+");
  // "No" is an answer about the passage, and not a word from it.
  const found = /^(yes|no)?$/i.test(words) ? null : new RegExp(`(?<![\\p{sc=Latin}\\d])${pattern}`, "iu").exec(quote);
  const mark = found && Object.assign(document.createElement("mark"), { textContent: found[0] });
  const parts = found ? [quote.slice(0, found.index), mark, quote.slice(found.index + found[0].length)] : [quote];
  $("blockquote", figure).append(...parts);
  $("b", figure).textContent = citation.document;
  $("span", figure).textContent = [citation.section, citation.page && `page ${citation.page}`].filter(Boolean).join(", ");
  return figure;
}

function showTable(item, rows, count, csv) {
  const table = copyOf("table");
  $(".count", table).textContent = count;
  for (const { document: name, answer, citations } of rows) {
    const row = copyOf("row"), details = $("details", row);
    $("th", row).textContent = name;
    $("summary", row).textContent = answer;
    details.append(...citations.map((citation) => quoted(citation, answer)));
    if (!citations.length) details.replaceWith(Object.assign(document.createElement("span"), { className: "dim", textContent: answer }));
    $("tbody", table).append(row);
  }
  $(".download", table).hidden = !csv;
  $(".download", table).onclick = () => {
    const href = URL.createObjectURL(new Blob([csv], { type: "text/csv" }));
    Object.assign(document.createElement("a"), { href, download: "answers.csv" }).click();
    URL.revokeObjectURL(href);
  };
  $(".sources", item).append(table);
}

// Returns what a screen reader should say.
function showResult(item, exchange) {
  const { answer, rows } = exchange;
  $(".working", item).hidden = true;
  if (rows) {
    const count = `Answered for ${rows.filter((row) => !row.abstained).length.toLocaleString()} of ${rows.length.toLocaleString()} documents.`;
    showTable(item, rows, count, exchange.csv);
    return count;
  }
  const scope = [answer.understood !== answer.question && `Read as: ${answer.understood}`, exchange.within && `Only within ${exchange.within}`];
  show($(".scope", item), scope.filter(Boolean).join(" · "));
  showSteps(item, answer.calls);
  const lines = answer.answer.split("\n");
  if (answer.is_list && answer.citations.length) {
    const listed = answer.citations.map((citation) => {
      const start = `[${citation.id}] ${citation.document}: `;
      const words = lines.find((line) => line.startsWith(start))?.slice(start.length);
      return { document: citation.document, answer: words || "Show the passage", citations: [citation] };
    });
    showTable(item, listed, lines[0]);
  } else {
    const said = $(".answer", item), isBare = hasDocuments && !answer.abstained && !answer.citations.length;
    show(said, answer.answer);
    said.classList.toggle("short", answer.answer.length <= SHORT_ANSWER);
    said.classList.toggle("abstained", answer.abstained);
    $(".sources", item).append(...answer.citations.map((citation) => quoted(citation, answer.answer)));
    if (isBare) show($(".problem", item), "It cites no passage, so nothing supports this answer.");
  }
  addFeedback(item, exchange);
  return answer.is_list ? lines[0] : answer.answer;
}

// Feedback

function addFeedback(item, exchange) {
  const box = copyOf("feedback").firstElementChild, form = $("form", box), own = form.elements, { answer } = exchange;
  const buttons = { right: $(".right", box), wrong: $(".wrong", box) };
  const press = () => Object.entries(buttons).forEach(([name, button]) => button.ariaPressed = name === exchange.verdict);
  const enable = () => {
    own.answer.disabled = own.absent.checked;
    own.document.disabled = own.quote.disabled = own.absent.checked || !hasDocuments;
    own.question.disabled = !hasDocuments;
  };
  const close = () => { form.hidden = true; buttons.wrong.focus(); };

  async function send(verdict, correction) {
    show($(".problem", box), "");
    $(".saved", box).textContent = "";
    try {
      await request("v1/feedback", { answer: toSendBack(answer), verdict, correction });
    } catch (error) {
      show($(".problem", box), explain(error));
      return false;
    }
    exchange.verdict = verdict;
    $(".saved", box).textContent = correction ? "Thank you. Your correction is saved." : "Thank you. That is saved.";
    press();
    remember();
    return true;
  }

  own.question.value = answer.understood || answer.question;
  own.document.value = answer.citations.at(-1)?.document ?? exchange.within ?? "";
  own.absent.onchange = enable;
  buttons.right.onclick = async () => { if (await send("right")) form.hidden = true; };
  buttons.wrong.onclick = async () => {
    if (!await send("wrong") || answer.is_list) return;
    form.hidden = false;
    (own.absent.checked ? own.absent : own.answer).focus();
    form.scrollIntoView({ block: "nearest" });
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (await send("wrong", { ...Object.fromEntries(new FormData(form)), absent: own.absent.checked })) close();
  };
  form.onkeydown = (event) => { if (event.key === "Escape") { event.stopPropagation(); close(); } };
  $(".cancel", form).onclick = close;
  enable();
  press();
  $(".card", item).append(box);
}

// Asking

function send(exchange, signal) {
  const { question, within } = exchange;
  if (exchange.each) return request("v1/ask-each", { question, progress: true }, signal);
  const history = exchanges.filter((each) => each.answer).slice(-MOST_EARLIER).map((each) => toSendBack(each.answer));
  return request("v1/ask", { question, within, history, progress: true }, signal);
}

async function ask(exchange) {
  const item = addExchange(exchange), calls = [], working = $(".working", item);
  exchanges.push(exchange);
  setRunning(new AbortController());
  item.scrollIntoView({ block: "nearest" });
  try {
    for await (const { event, ...data } of eventsOf(await send(exchange, running.signal))) {
      if (event === "error") throw new Refusal(data.detail);
      if (event === "call") showSteps(item, calls.push(data) && calls);
      if (event === "answer") exchange.answer = data;
      if (event === "table") Object.assign(exchange, data);
      if (event === "progress") {
        $("span", working).textContent = `Read ${data.done.toLocaleString()} of ${data.total.toLocaleString()} documents`;
        Object.assign($("progress", working), { hidden: false, max: data.total, value: data.done });
      }
    }
    if (!exchange.answer && !exchange.rows) throw new Error("the reply was cut short");
    $("#announcer").textContent = showResult(item, exchange);
    remember();
  } catch (error) {
    working.hidden = true;
    show($(".problem", item), explain(error));
    exchanges = exchanges.filter((each) => each !== exchange);
    Object.assign($(".again", item), { hidden: false, onclick: () => {
      if (running) return;
      item.remove();
      fields.question.focus();
      ask({ question: exchange.question, within: scope(), each: exchange.each });
    } });
  }
  setRunning(null);
  item.scrollIntoView({ block: item.offsetHeight > innerHeight / 2 ? "start" : "nearest" });
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement?.matches("#stop, #send")) fields.question.focus();
  $("#stop").hidden = !running;
  $("#send").hidden = !!running;
}

const scope = () => (!fields.each.checked && fields.within.value.trim()) || undefined;

composer.onsubmit = (event) => {
  event.preventDefault();
  const question = fields.question.value.trim();
  if (running || !question) return;
  ask({ question, within: scope(), each: fields.each.checked });
  fields.question.value = "";
  fields.each.checked = fields.within.disabled = false;
  fields.question.focus();
};
fields.question.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
};
fields.each.onchange = () => { fields.within.disabled = fields.each.checked; };
$("#stop").onclick = () => running?.abort();
$("#restart").onclick = () => {
  running?.abort();
  exchanges = [];
  remember();
  composer.reset();
  fields.within.disabled = false;
  $("#exchanges").replaceChildren();
  enter();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "/" && !event.target.matches("input:not([type=checkbox]), textarea")) {
    event.preventDefault();
    fields.question.focus();
  }
};

let offering = null;
async function offerFiles({ target }) {
  if (!target.matches("[list=files]")) return;
  const mine = offering = request(`v1/documents?like=${encodeURIComponent(target.value.trim())}`).then((reply) => reply.json());
  const names = await mine.catch(() => []);
  if (mine === offering) $("#files").replaceChildren(...names.map((name) => new Option("", name)));
}
document.addEventListener("input", offerFiles);
document.addEventListener("focusin", offerFiles);

// Starting

function askForToken(problem) {
  localStorage.removeItem("token");
  composer.hidden = $("#welcome").hidden = $("#exchanges").hidden = $("#restart").hidden = true;
  $("#entry").hidden = false;
  show($("#entry .problem"), problem ?? "");
  $("#entry input").select();
}

function enter() {
  const isEmpty = !$("#exchanges").children.length;
  composer.hidden = $("#exchanges").hidden = false;
  $("#entry").hidden = true;
  $("#welcome").hidden = !isEmpty;
  $("#restart").hidden = isEmpty;
  fields.question.focus();
}

async function start(token) {
  // A header can hold nothing else, and `fetch` would fail as if the server were down.
  if (token) localStorage.setItem("token", token.trim().replace(/[^ -~]/g, "?"));
  try {
    const [agent] = (await (await request("v1/models")).json()).data;
    document.title = $("#name").textContent = `Ask ${agent.id}`;
    $("#description").textContent = agent.has_documents ? "" : agent.description;
    document.body.classList.toggle("has-documents", hasDocuments = agent.has_documents);
  } catch (error) {
    return error.needsToken || show($("#trouble"), explain(error));
  }
  if (!$("#exchanges").children.length) exchanges.forEach((each) => showResult(addExchange(each), each));
  show($("#trouble"), "");
  enter();
}

$("#entry").onsubmit = (event) => {
  event.preventDefault();
  start($("#entry input").value);
};

// A link may bring the token after its `#`, which browsers send to no server.
function startFromAddress() {
  const linked = /^#token=(.+)/.exec(location.hash)?.[1];
  if (linked) history.replaceState(null, "", location.pathname);
  start(linked && decodeURIComponent(linked));
}
onhashchange = startFromAddress;
startFromAddress();
