
// Draws where one reply's time went, and on which workers.

const STAGES = {
  router: "The router read and tokenized the request, and chose workers.",
  queue: "It waited for its turn on a worker.",
  page_wait: "It waited for free memory.",
  prefill: "The prompt was computed, apart from any of it that was cached.",
  transfer: "KV pages moved between workers, as far as that did not overlap the prefill.",
  first_step: "The first token was sampled.",
  decode: "The other tokens were generated.",
  moved: "The reply paused, while it moved to another worker.",
};
for (const [name, meaning] of Object.entries(STAGES)) {
  byId("stages").append(make("dt", "", make("i", name), name.replace("_", " ")), make("dd", "", meaning));
}

function duration(ms) {
  if (ms < 10) return `${ms.toFixed(1)} ms`;
  if (ms < 1000) return `${count(ms)} ms`;
  return `${(ms / 1000).toFixed(2)} s`;
}

function wayOf({ prefill, decode }) {
  // After a long wait, the headers come before the first token, and so name no worker.
  if (!decode) return "It waited long for its first token.";
  if (prefill === "local") return `${decode} computed the prompt itself, with no hand-off.`;
  return `${prefill} computed the prompt, and handed its KV to ${decode}.`;
}

function moveOf({ kind, origin, target, after_tokens }) {
  const cause = kind === "migration" ? `${origin} passed it on live` : `${origin} was lost or stopped`;
  return make("p", "note move", make("i", "moved"), `It moved to ${target} after ${counted(after_tokens, "token")}: ${cause}.`);
}

function figuresOf({ firstToken, parts, usage }) {
  const tokens = usage.completion_tokens;
  const decoding = parts.filter(([name]) => name === "decode").reduce((sum, [, ms]) => sum + ms, 0);
  const prompt = `${count(usage.prompt_tokens)} tokens in (${count(usage.prompt_tokens_details.cached_tokens)} cached)`;
  const speed = tokens > 1 && decoding ? ` · ${count((1000 * (tokens - 1)) / decoding)} tokens/s` : "";
  return `First token after ${duration(firstToken)} · ${prompt} · ${count(tokens)} out${speed}`;
}

function timelineOf(turn) {
  const notes = [figuresOf(turn), wayOf(turn)].map((text) => make("p", "note", text));
  return make("div", "timeline", ...chart(turn.parts, duration), ...notes, ...turn.moves.map(moveOf));
}
