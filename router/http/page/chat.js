
// The chat. A turn is plain data, so that the conversation outlives a reload.

const CUT_OFF = "The connection was cut before the reply ended.";
const NEAR_THE_END_PIXELS = 40;
let turns = JSON.parse(sessionStorage.getItem("turns") ?? "[]");
let running = null;

// Yields each chunk, and `{ move }` whenever the reply has moved to another worker.
async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const read = await reader.read().catch(() => ({ done: true }));
    if (read.done) throw new Error(CUT_OFF);
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (event.startsWith(": moved ")) yield { move: JSON.parse(event.slice(": moved ".length)) };
      if (event.startsWith(":")) continue;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function stream(turn, messages, signal, show) {
  const options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ messages, stream: true, stream_options: options });
  let last = performance.now();
  const reply = await call("v1/chat/completions", { method: "POST", body, signal, headers: { "x-baton-moves": "1" } });
  const header = (name) => reply.headers.get(name) ?? "";
  turn.parts = [...header("server-timing").matchAll(/(\w+);dur=([\d.]+)/g)].map(([, name, ms]) => [name, +ms]);
  turn.prefill = header("x-baton-prefill");
  turn.decode = header("x-baton-decode");
  for await (const { move, choices, usage } of eventsOf(reply)) {
    const waited = performance.now() - last;
    if (move) turn.moves.push(move);
    if (move && !turn.usage) continue;
    last += waited;
    if (move) {
      turn.parts.push(["moved", waited], ["decode", 0]);
      continue;
    }
    if (turn.usage) turn.parts.at(-1)[1] += waited;
    else turn.parts.push(["decode", 0]);
    turn.firstToken ??= waited;
    turn.usage = usage;
    turn.isFull ||= choices[0]?.finish_reason === "length";
    show(choices[0]?.delta.reasoning_content ?? "", choices[0]?.delta.content ?? "");
  }
}

// Makes a change, and stays at the end of the chat unless the user has scrolled up to read.
function following(change) {
  const scroller = byId("scroller");
  const wasAtTheEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PIXELS;
  change();
  if (wasAtTheEnd) scrollToTheEnd();
}

const scrollToTheEnd = () => byId("scroller").scrollTo(0, byId("scroller").scrollHeight);

// A phone's keyboard, or the workers' cards, can take room from the chat.
let roomBefore = 0;
new ResizeObserver(() => {
  const { scrollHeight, scrollTop, clientHeight } = byId("scroller");
  if (scrollHeight - scrollTop - roomBefore < NEAR_THE_END_PIXELS) scrollToTheEnd();
  roomBefore = clientHeight;
}).observe(byId("scroller"));

function drawTurn(turn) {
  const thought = make("p", "said note", turn.thought);
  const answer = make("p", "said answer", turn.answer);
  thought.hidden = !turn.thought;
  const card = make("div", "card", thought, answer);
  byId("turns").append(make("p", "said asked", turn.asked), card);
  return { card, thought, answer };
}

// The timeline is drawn only now, or a screen reader would read it out again for each token.
function drawEnding(turn, card) {
  if (turn.error) card.append(make("p", "bad", turn.error));
  if (turn.isStopped) card.append(make("p", "note", "You stopped this reply."));
  if (turn.isFull) {
    const button = Object.assign(make("button", "", "Start a new chat"), { onclick: startAgain });
    card.append(make("p", "note", "This was cut off, since the chat or this one reply is as long as the server allows."), button);
  }
  if (turn.usage) card.append(timelineOf(turn));
}

async function send(asked) {
  const answered = turns.filter((turn) => turn.answer);
  const said = answered.flatMap((turn) => [{ role: "user", content: turn.asked }, { role: "assistant", content: turn.answer }]);
  const turn = { asked, thought: "", answer: "", moves: [] };
  const chat = turns;
  chat.push(turn);
  const { card, thought, answer } = drawTurn(turn);
  card.ariaBusy = "true";
  const controller = new AbortController();
  setRunning(controller);
  scrollToTheEnd();
  try {
    await stream(turn, [...said, { role: "user", content: asked }], controller.signal, (thinking, text) => following(() => {
      turn.thought += thinking;
      turn.answer += text;
      thought.append(thinking);
      answer.append(text);
      thought.hidden = !turn.thought;
      setText(byId("progress"), turn.moves.length ? `Moved to ${turn.moves.at(-1).target} · ${figuresOf(turn)}` : figuresOf(turn));
    }));
  } catch (error) {
    turn.isStopped = controller.signal.aborted;
    turn.isFull = error.code === "context_length_exceeded";
    if (!turn.isStopped) turn.error = error.message;
  }
  if (chat !== turns) return; // The user has started a new chat meanwhile.
  card.ariaBusy = null;
  following(() => {
    drawEnding(turn, card);
    if (!turn.answer && !byId("message").value) setMessage(asked);
  });
  setRunning(null);
}

function setRunning(controller) {
  running = controller;
  // A button that is disabled would lose the focus.
  if (document.activeElement.matches("#send, #stop")) byId("message").focus();
  byId("send").disabled = Boolean(running);
  byId("stop").disabled = !running;
  setText(byId("progress"), running ? "Waiting for the first token…" : "");
}

function setMessage(text) {
  byId("message").value = text;
  fitMessageBox();
}

function fitMessageBox() {
  const box = byId("message");
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
}

function startAgain() {
  running?.abort();
  turns = [];
  byId("turns").replaceChildren();
  setRunning(null);
  byId("message").focus();
}

byId("chat").onsubmit = (event) => {
  event.preventDefault();
  const asked = byId("message").value;
  byId("message").focus();
  if (running || !asked.trim()) return;
  setMessage("");
  send(asked);
};
byId("message").oninput = () => following(fitMessageBox);
byId("message").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("chat").requestSubmit();
  }
};
byId("stop").onclick = () => running?.abort();
byId("forget").onclick = startAgain;
addEventListener("pagehide", () => {
  const kept = running ? turns.with(-1, { ...turns.at(-1), error: CUT_OFF }) : turns;
  sessionStorage.setItem("turns", JSON.stringify(kept));
});

for (const turn of turns) drawEnding(turn, drawTurn(turn).card);
byId("help").open = !turns.length && matchMedia("(min-width: 48rem)").matches;
scrollToTheEnd();
