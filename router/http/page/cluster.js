
// Polls GET /cluster, and draws a card for each worker.

const DOING = { idle: "Idle", prompts: "Computing prompts", streams: "Generating", both: "Generating and computing prompts" };
const ABSENT = {
  starting: "It has not answered yet. It may be loading the model.",
  lost: "Contact with it was lost. Its replies go on elsewhere, and it is used again once it is back.",
};
let lastSeen = new Map();

function heading(name, state) {
  const isWell = ["ready", "starting", "draining", "leaving"].includes(state);
  return make("div", "line", make("strong", "", name), make("span", isWell ? "last note" : "last bad", state));
}

function workerCard(worker, rate) {
  const { free, cached, used, quarantined } = worker.pages;
  const pages = Object.entries({ used, cached, ...(quarantined && { quarantined }), free });
  const moved = (worker.counters.kv_bytes_sent + worker.counters.kv_bytes_received) / 1e6;
  const requests = `${counted(worker.held.seats, "request")} running, ${worker.held.queue_places} waiting`;
  const speed = `${count(rate)} ${worker.role === "prefill" ? "prompt" : "reply"} tokens/s`;
  const troubles = [worker.error, ...worker.pairs.map((pair) => pair.error)].filter(Boolean);
  return make("div", "card worker",
    heading(worker.id, worker.state),
    make("p", "note", `${DOING[worker.doing]} · ${speed}`),
    make("p", "note traffic", `${requests} · ${moved.toFixed(1)} MB of KV moved by ${worker.transport}`),
    ...chart(pages, (amount) => counted(amount, "page")),
    ...troubles.map((trouble) => make("p", "bad", trouble)));
}

function absentCard({ id, address, state, error }) {
  const notes = [ABSENT[state], `${address}: ${error}`].filter(Boolean).map((text) => make("p", "note", text));
  return make("div", "card absent", heading(id ?? address, state), ...notes);
}

function showCluster(view) {
  const seen = new Map();
  const now = performance.now();
  const cards = view.workers.sort((a, b) => b.role.localeCompare(a.role)).map((worker) => {
    const tokens = worker.counters[worker.role === "prefill" ? "computed_tokens" : "tokens_generated"];
    const before = lastSeen.get(worker.incarnation);
    seen.set(worker.incarnation, { tokens, now });
    return workerCard(worker, before ? (1000 * (tokens - before.tokens)) / (now - before.now) : 0);
  });
  lastSeen = seen;
  const selection = getSelection();
  if (!selection.isCollapsed && selection.containsNode(byId("cluster"), true)) return;
  byId("workers").replaceChildren(...cards, ...view.unreachable.map(absentCard));
  const { failovers, migrations } = view.counters;
  const met = view.targets.requests ? ` · ${Math.round(100 * view.targets.share_met)}% within the latency targets` : "";
  setText(byId("summary"), `${view.in_flight} in flight · ${counted(failovers, "failover")} · ${counted(migrations, "migration")}${met}`);
}

function showState(sentence) {
  setText(byId("state"), sentence);
  byId("state").hidden = !sentence;
}

async function watchCluster() {
  try {
    const view = await (await call("cluster", { signal: AbortSignal.timeout(5000) })).json();
    showCluster(view);
    if (view.workers.some((worker) => worker.role !== "prefill" && worker.state === "ready")) {
      setText(byId("model"), (await (await call("v1/models")).json()).data[0].id);
      showState("");
    } else if (view.unreachable.some(({ state }) => state === "lost") || view.workers.some(({ state }) => state === "draining")) {
      showState("No worker can generate just now. Replies wait a while for one to come back.");
    } else {
      showState("The server is starting: no worker can generate yet.");
    }
  } catch (error) {
    showState(error.status ? error.message : SERVER_IS_DOWN);
    byId("workers").replaceChildren();
    setText(byId("summary"), "");
  }
  setTimeout(watchCluster, 500);
}

watchCluster();
