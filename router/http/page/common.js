"use strict";
// What the other scripts share: making elements, and calling the router with the user's key.

const byId = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");
const counted = (number, thing) => `${count(number)} ${thing}${number === 1 ? "" : "s"}`;

// Every string reaches the page through here, `append` or `textContent`, so none is read as HTML.
function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

// Replacing a text with itself would drop the user's selection, and make a screen reader say it again.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Each part is a name and an amount. The legend adds up the parts that share a name.
function chart(parts, format) {
  const totals = new Map();
  for (const [name, amount] of parts) totals.set(name, (totals.get(name) ?? 0) + amount);
  const total = parts.reduce((sum, [, amount]) => sum + amount, 0);
  const label = (name, amount) => `${name.replace("_", " ")} ${format(amount)}`;
  const bar = make("div", "bar");
  for (const [name, amount] of parts.filter(([name, amount]) => amount > 0 || name === "moved")) {
    const piece = bar.appendChild(Object.assign(make("span", name), { title: label(name, amount) }));
    piece.style.flexGrow = (1000 * amount) / total;
  }
  const entries = [...totals].map(([name, amount]) => make("span", "", make("i", name), label(name, amount)));
  return [bar, make("div", "legend", ...entries)];
}

const SERVER_IS_DOWN = "The server does not answer. It may be down or restarting; this page keeps trying.";
let key = sessionStorage.getItem("key");

// Throws an error with a plain sentence, and with the reply's `status` and `code` if there was one.
async function call(path, options = {}) {
  const sent = key;
  const headers = { "content-type": "application/json", ...(sent && { authorization: `Bearer ${sent}` }), ...options.headers };
  const reply = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error(SERVER_IS_DOWN);
  });
  if (reply.ok) return reply;
  const { error } = await reply.json().catch(() => ({}));
  const aboutKey = sent ? "That key was refused. Enter another." : "This server needs an API key.";
  // A proxy in front of a dead router answers with a page of its own.
  const message = reply.status === 401 ? aboutKey : error?.message ?? SERVER_IS_DOWN;
  if (reply.status === 401 && sent === key) askForKey();
  throw Object.assign(new Error(message), { status: reply.status, code: error?.code });
}

function askForKey() {
  if (!byId("sign-in").hidden) return;
  byId("sign-in").hidden = false;
  byId("change-key").hidden = true;
  byId("key").select();
  byId("key").focus();
}

byId("change-key").hidden = !key;
byId("change-key").onclick = askForKey;
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  sessionStorage.setItem("key", key);
  byId("sign-in").hidden = true;
  byId("change-key").hidden = false;
  byId("message").focus();
};
