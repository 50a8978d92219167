// @ts-check
// Polls status.json for one page of listeners. It runs in one module with dom.js.

/**
 * @typedef {Record<string, number>} ByCause
 * @typedef {{bytes_to_backend: number, bytes_to_client: number, connections_active: number,
 *   connections_total: number, udp_flows_active?: number, udp_flows_total?: number}} Counts
 * @typedef {Counts & {name: string, address: string, state: string, weight: number, backup: boolean,
 *   drained: boolean, errors: ByCause, last_failure: ?{reason: string, age_seconds: number},
 *   down_seconds: ?number, failing: ?{clients: number, age_seconds: number},
 *   agent?: {weight_percent: number, down: ?string, error: ?string}}} Backend
 * @typedef {{name: string, balance: string, active_backend: ?string, health: ?string, listeners: number,
 *   connections_queued: number, backends_available: number, unresolved: Record<string, string>, backends: Backend[]}} Pool
 * @typedef {Counts & {name: string, listen: string[], path?: string, pool: ?string, sni?: Record<string, string>,
 *   first_bytes?: Record<string, string>, on_silence?: string,
 *   max_connections: ?number, connection_errors: ByCause, datagrams_dropped: ByCause}} Listener
 * @typedef {Counts & {listeners: number, backends: number, backends_available: number,
 *   connection_errors: number, datagrams_dropped: number}} Totals
 * @typedef {{version: string, state: string, uptime_seconds: number, engine: string, workers: number,
 *   engine_fallback_reason: ?string, config: {reloads_applied: number, last_reload_error: ?string, restart_needed: string[]},
 *   kubernetes: ?{from_state_file: boolean, last_updated: ?string},
 *   totals: Totals, listeners_matched: number, listeners: Listener[], pools: Pool[]}} Status
 * @typedef {{time: number, count: number, points: number[]}} Series
 */

const PAGE_SIZE = 25;
const FOLDED_BACKENDS = 8;
const POLL_MS = 1000;
const MAX_POINTS = 120;
/** The CSS class of each state. Any other state is "bad". @type {Record<string, string>} */
const TONES = { serving: "good", up: "good", draining: "warn", stopping: "warn", ejected: "warn", failing: "warn",
  checking: "quiet", removed: "quiet" };
/** The states of a backend, with the one that most needs attention first. */
const URGENCY = ["down", "ejected", "failing", "checking", "draining", "removed", "up"];

const byId = (/** @type {string} */ id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
/** The pools whose backends are all shown. @type {Set<string>} */
const unfolded = new Set();
/** The history of each figure on the page, by key. @type {Map<string, Series>} */
let series = new Map();
/** `series` as of the last poll. Figures that have left the page are dropped with it. @type {Map<string, Series>} */
let earlier = new Map();
/** The process's uptime in the last answer, which is the clock of every series. */
let now = 0;
let offset = 0;
/** Numbers the polls, so that an answer that was overtaken is ignored. */
let latestPoll = 0;
let timer = 0;
/** The last answer. @type {Status | undefined} */
let shown;
/** When the first of the present run of polls failed. @type {Date | undefined} */
let lostAt;
/** Whether a listener may have left the totals since the last answer, with its counts. */
let totalsHaveJumped = false;

/** Fetches and shows the status, and schedules the next poll. */
async function poll() {
  clearTimeout(timer);
  const thisPoll = ++latestPoll;
  const query = new URLSearchParams({
    match: byId("match").value,
    problems: `${byId("problems").checked}`,
    offset: `${offset}`,
    limit: `${PAGE_SIZE}`,
  });
  /** @type {?Status} */
  const status = await fetch(`status.json?${query}`, { signal: AbortSignal.timeout(5000) })
    .then((response) => (response.ok ? response.json() : null))
    // A gateway may answer with JSON of its own.
    .then((answer) => (answer?.totals && answer.listeners ? answer : null))
    .catch(() => null);
  if (thisPoll !== latestPoll) return;
  timer = setTimeout(poll, POLL_MS);
  lostAt = status ? undefined : (lostAt ?? new Date());
  document.body.classList.toggle("stale", !status);
  const since = lostAt?.toLocaleTimeString();
  const notice = `Ringway has been unreachable since ${since}.${shown ? " These are its last figures." : ""}`;
  update(byId("contact"), ...(status ? [] : [element("p", "notice bad", notice)]));
  if (!status) {
    update(byId("state"), pill("unreachable"));
  } else if (offset > 0 && status.listeners.length === 0) {
    turnTo(0, "replaceState");
  } else {
    show(status);
  }
}

/** Records the figures of `status`, and updates the page. @param {Status} status */
function show(status) {
  const { totals, config, listeners_matched: matched } = status;
  totalsHaveJumped = !!shown && (totals.listeners < shown.totals.listeners || config.reloads_applied !== shown.config.reloads_applied);
  shown = status;
  earlier = series;
  series = new Map();
  now = status.uptime_seconds;
  const notices = [
    ["bad", "The last reload was refused, and the old configuration serves on", config.last_reload_error],
    ["warn", "These changes need a restart", config.restart_needed.join(", ")],
    ["warn", "Not synced with the API server; serving the state file of",
      status.kubernetes?.from_state_file ? status.kubernetes.last_updated : null],
    ["quiet", "Using epoll, because io_uring is not available", status.engine_fallback_reason],
  ].filter(([, , detail]) => detail);
  const errors = rate("errors", totals.connection_errors + totals.datagrams_dropped, totalsHaveJumped);
  const overview = [
    tile("New connections and flows", "blue", rate("begun", begun(totals), totalsHaveJumped), (value) => `${short(value)}/s`),
    tile("Open now", "violet", level("open", active(totals)), short),
    tile("Throughput", "good", rate("bytes", bytes(totals), totalsHaveJumped), bitRate),
    tile("Errors and drops", errors.some(Boolean) ? "bad" : "quiet", errors, (value) => `${short(value)}/s`),
  ];
  const pools = new Map(status.pools.map((pool) => [pool.name, pool]));
  const listed = new Set(status.listeners.flatMap(poolsOf));
  const cards = [
    ...status.listeners.map((listener) => card(listener, poolsOf(listener).flatMap((name) => pools.get(name) ?? []))),
    ...status.pools.filter((pool) => !listed.has(pool.name)).map(poolCard),
  ];

  update(byId("state"), pill(status.state));
  update(byId("about"), new Text(
    `v${status.version} · ${status.engine} · ${counted(status.workers, "worker")} · up ${duration(now)} · ` +
    `${totals.backends_available.toLocaleString("en")} of ${counted(totals.backends, "backend")} available`));
  update(byId("notices"), ...notices.map(([tone, what, detail]) => element("p", `notice ${tone}`, `${what}: ${detail}`)));
  update(byId("overview"), ...overview);
  update(byId("listeners"), ...(cards.length ? cards : [element("p", "quiet", "No listener matches.")]));
  for (const place of document.querySelectorAll(".paging")) update(place, ...paging(status.listeners.length, matched));
}

/** Builds the count of listeners, and the buttons for the other pages. @param {number} listed @param {number} matched */
function paging(listed, matched) {
  if (matched <= PAGE_SIZE && offset === 0) return [element("span", "quiet", counted(matched, "listener"))];
  const button = (/** @type {string} */ label, /** @type {number} */ to, /** @type {boolean} */ isUseful) =>
    having(element("button", "", label), { type: "button", "data-offset": `${to}`, ...(isUseful ? {} : { disabled: "" }) });
  return [element("span", "quiet", `${offset + 1}–${offset + listed} of ${counted(matched, "listener")}`),
    button("Previous", Math.max(0, offset - PAGE_SIZE), offset > 0),
    button("Next", offset + PAGE_SIZE, offset + PAGE_SIZE < matched)];
}

/**
 * Builds one figure of the overview, with its chart.
 * @param {string} title @param {string} tone @param {number[]} points @param {(value: number) => string} format
 */
function tile(title, tone, points, format) {
  const peak = element("small", "quiet", points.some(Boolean) ? `peak ${format(Math.max(...points))}` : "");
  return element("div", "card", element("div", "quiet", title), element("div", "figure", latest(points, format), peak), chart(points, tone));
}

/** Builds a listener's card. @param {Listener} listener @param {Pool[]} pools */
function card(listener, pools) {
  const measure = (/** @type {string} */ value, /** @type {string} */ label) =>
    element("div", "measure", element("b", "", value), element("span", "quiet", label));
  const arrivals = rate(`begun ${listener.name}`, begun(listener));
  const throughput = rate(`bytes ${listener.name}`, bytes(listener));
  const [first, ...others] = pools.map((pool) => section(pool, listener));
  const isFull = listener.connections_active >= (listener.max_connections ?? Infinity);
  const head = element("div", "head",
    element("div", "", element("h2", "", listener.name), element("code", "", listener.listen.join("  ")),
      isFull ? element("span", "pill bad", `full: max_connections is ${listener.max_connections}`) : "",
      listener.path ? element("div", "quiet", `${listener.path} path`) : "", first?.about ?? ""),
    measure(short(active(listener)), "open"),
    measure(latest(arrivals, short), "new/s"),
    measure(latest(throughput, bitRate), "throughput"),
    chart(throughput, "good"));

  const errors = [causes(listener.connection_errors, "Connection errors: "), causes(listener.datagrams_dropped, "Datagrams dropped: ")];
  return keyed(`listener ${listener.name}`, element("article", "card", head, ...(first?.body ?? []),
    ...others.flatMap(({ about, body }) => [element("div", "foot", about), ...body]),
    ...errors.filter(Boolean).map((text) => element("div", "foot quiet", text))));
}

/** Builds the card of a pool that no listener has. @param {Pool} pool */
function poolCard(pool) {
  const { about, body } = section(pool);
  const head = element("div", "head", element("div", "", element("h2", "", pool.name), element("code", "", "no listener"), about));
  return keyed(`pool ${pool.name}`, element("article", "card", head, ...body));
}

/** Builds the part of a card that shows one pool. @param {Pool} pool @param {Listener} [listener] */
function section(pool, listener) {
  const check = pool.health ? `${pool.health} check` : "no active check";
  const members = pool.backends.filter((backend) => backend.state !== "removed");
  const tone = pool.backends_available === 0 ? "bad" : members.some((backend) => stateOf(backend) !== "up") ? "warn" : "good";
  const names = Object.entries(listener?.sni ?? {}).filter(([, to]) => to === pool.name).map(([name]) => name);
  if (listener?.sni && listener.pool === pool.name) names.push("other names");
  const starts = Object.entries(listener?.first_bytes ?? {}).filter(([, to]) => to === pool.name);
  names.push(...starts.map(([bytes]) => (bytes ? `${JSON.stringify(bytes)}…` : "clients without TLS")));
  if (listener?.on_silence === pool.name) names.push("silent clients");
  const purpose = names.length ? ` for ${names.join(", ")}` : "";
  const about = keyed(pool.name, element("div", "quiet", `pool ${pool.name}${purpose} · ${pool.balance} · ${check} · `,
    element("span", tone, `${pool.backends_available} of ${members.length} available`),
    pool.connections_queued ? element("span", "warn", ` · ${pool.connections_queued} queued`) : "",
    pool.listeners > 1 ? ` · shared: its rows count the traffic of ${pool.listeners} listeners` : ""));

  const isLong = pool.backends.length > FOLDED_BACKENDS;
  const isFolded = isLong && !unfolded.has(pool.name);
  const headings = ["Backend", "State", "Weight", "Open", "New/s", "Throughput", "", "Last failure"];
  const table = element("table", "",
    element("tr", "", ...headings.map((heading) => element("th", "", heading))),
    ...(isFolded ? mostTelling(pool.backends) : pool.backends).map((backend) => row(pool, backend)));
  const fold = element("button", "", isFolded ? `Show all ${pool.backends.length} backends` : "Show fewer");

  const body = [keyed(`rows ${pool.name}`, element("div", "rows", table)),
    ...(isLong ? [keyed(`fold ${pool.name}`, element("div", "foot", having(fold, { "data-fold": pool.name })))] : []),
    ...Object.entries(pool.unresolved).map(([name, why]) => element("div", "foot bad", `${name} does not resolve: ${why}`))];
  return { about, body };
}

/** Chooses the rows of a folded pool: those searched for, then the worst. They keep their order. @param {Backend[]} backends */
function mostTelling(backends) {
  const text = byId("match").value.trim().toLowerCase();
  const isFound = (/** @type {Backend} */ { name, address }) => !!text && `${name}\n${address}`.toLowerCase().includes(text);
  const rank = (/** @type {Backend} */ backend) => (isFound(backend) ? 0 : URGENCY.length) + URGENCY.indexOf(stateOf(backend));
  const chosen = new Set([...backends].sort((a, b) => rank(a) - rank(b)).slice(0, FOLDED_BACKENDS));
  return backends.filter((backend) => chosen.has(backend));
}

/** Builds a backend's table row. @param {Pool} pool @param {Backend} backend */
function row(pool, backend) {
  const key = JSON.stringify([pool.name, backend.name, backend.address]);
  const throughput = rate(`backend bytes ${key}`, bytes(backend));
  const marks = [!backend.name.endsWith(backend.address) && backend.address, backend.backup && "backup",
    backend.name === pool.active_backend && "active",
    backend.drained && backend.state !== "draining" && "drained"];
  const { last_failure: failure, failing, agent, down_seconds: downFor } = backend;
  const failures = [downFor != null && `down for ${duration(downFor)}`, agent?.down,
    failure && (backend.state === "down" && !agent?.down ? failure.reason : `${failure.reason}, ${duration(failure.age_seconds)} ago`),
    failing && `failed its last ${failing.clients > 1 ? counted(failing.clients, "client") : "client"}, ${duration(failing.age_seconds)} ago`,
    agent?.error && `agent: ${agent.error}`, causes(backend.errors, "")];
  const state = stateOf(backend);
  const share = agent && agent.weight_percent !== 100 ? ` × ${agent.weight_percent}%` : "";
  const figure = (/** @type {string} */ label, /** @type {string} */ value) => having(element("td", "", value), { "data-label": label });
  return keyed(key, element("tr", "",
    element("td", "", `${backend.name} `, element("code", "", marks.filter(Boolean).join(" · "))),
    element("td", "", pill(state)),
    figure("weight", `${backend.weight}${share}`),
    figure("open", short(active(backend))),
    figure("new/s", latest(rate(`backend begun ${key}`, begun(backend)), short)),
    figure("", latest(throughput, bitRate)),
    element("td", "", chart(throughput, "blue")),
    element("td", ["down", "ejected", "failing"].includes(state) ? "bad" : "quiet", failures.filter(Boolean).join(" · "))));
}

/**
 * Records a counter, and returns the history of its growth per second. A counter that has fallen or
 * jumped gives no point, since its growth is not known.
 * @param {string} key @param {number} count
 */
function rate(key, count, hasJumped = false) {
  const last = earlier.get(key);
  if (last && now >= last.time && (hasJumped || count < last.count)) series.set(key, { ...last, time: now, count });
  return track(key, count, (last) => (last ? [(count - last.count) / (now - last.time)] : []));
}

/** Records a gauge, and returns its history. @param {string} key @param {number} value */
function level(key, value) {
  return track(key, value, () => [value]);
}

/**
 * Adds the points that `sample` returns to the series `key`, and returns all its points.
 * @param {string} key @param {number} count @param {(last: Series | undefined) => number[]} sample
 */
function track(key, count, sample) {
  let last = series.get(key) ?? earlier.get(key);
  // Time goes back when the process has been restarted.
  if (last && now < last.time) last = undefined;
  // Typing and paging poll early, and a short interval would make a noisy point.
  if (!last || now - last.time > POLL_MS / 2000) {
    last = { time: now, count, points: [...(last?.points ?? []), ...sample(last)].slice(-MAX_POINTS) };
  }
  series.set(key, last);
  return last.points;
}

/** Draws a sparkline, with the newest point on the right. @param {number[]} points @param {string} tone */
function chart(points, tone) {
  const shape = (/** @type {string} */ tag, /** @type {Record<string, string>} */ attributes) =>
    having(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", class: tone, "aria-hidden": "true" });
  if (points.length < 2) return svg;
  const step = 100 / Math.max(points.length - 1, 20);
  const peak = Math.max(...points) || 1;
  const start = 100 - step * (points.length - 1);
  const line = points.map((value, index) => `${start + step * index},${96 - (86 * value) / peak}`).join(" ");
  svg.append(shape("polygon", { points: `${start},100 ${line} 100,100` }), shape("polyline", { points: line }));
  return svg;
}

const pill = (/** @type {string} */ state) => element("span", `pill ${TONES[state] ?? "bad"}`, state);
const stateOf = (/** @type {Backend} */ backend) => (backend.state === "up" && backend.failing ? "failing" : backend.state);
const poolsOf = (/** @type {Listener} */ { pool, sni, first_bytes, on_silence }) =>
  [...new Set([pool ?? [], Object.values(sni ?? {}), Object.values(first_bytes ?? {}), on_silence ?? []].flat())];
const begun = (/** @type {Counts} */ counts) => counts.connections_total + (counts.udp_flows_total ?? 0);
const active = (/** @type {Counts} */ counts) => counts.connections_active + (counts.udp_flows_active ?? 0);
const bytes = (/** @type {Counts} */ counts) => counts.bytes_to_backend + counts.bytes_to_client;
const compact = new Intl.NumberFormat("en", { notation: "compact" });
const short = (/** @type {number} */ value) => compact.format(value < 1 ? value : Math.round(value));
const counted = (/** @type {number} */ count, /** @type {string} */ noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Formats the newest point. @param {number[]} points @param {(value: number) => string} format */
function latest(points, format) {
  return points.length ? format(points[points.length - 1]) : "–";
}

/** Lists counts by cause, or returns "" if there are none. @param {ByCause} counts @param {string} title */
function causes(counts, title) {
  const parts = Object.entries(counts).map(([cause, count]) => `${cause} ${count.toLocaleString("en")}`);
  return parts.length ? title + parts.join(" · ") : "";
}

/** @param {number} bytesPerSecond */
function bitRate(bytesPerSecond) {
  const bits = 8 * bytesPerSecond;
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bits, 1)) / 3));
  const value = bits / 1000 ** power;
  return `${value.toFixed(power && value < 10 ? 1 : 0)} ${["", "k", "M", "G", "T"][power]}bit/s`;
}

/** Formats a duration in one unit. @param {number} seconds */
function duration(seconds) {
  const [size, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : seconds < 172800 ? [3600, "h"] : [86400, "days"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

/**
 * Shows the page that starts at the listener with this index, and puts the view in the address.
 * @param {number} first @param {"pushState" | "replaceState"} record
 */
function turnTo(first, record) {
  offset = first;
  const view = { match: byId("match").value, problems: byId("problems").checked ? "true" : "", offset: first ? `${first}` : "" };
  const address = new URL(location.href);
  address.search = `${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;
  history[record](null, "", address);
  poll();
}

/** Shows the view that the address names. */
function followAddress() {
  const view = new URLSearchParams(location.search);
  byId("match").value = view.get("match") ?? "";
  byId("problems").checked = view.get("problems") === "true";
  offset = Number(view.get("offset")?.match(/^\d{1,9}$/)?.[0] ?? 0);
  poll();
}

byId("toolbar").onsubmit = (event) => event.preventDefault();
byId("match").oninput = () => turnTo(0, "replaceState");
byId("problems").oninput = () => turnTo(0, "pushState");
document.onclick = ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  const { fold, offset: first } = target.dataset;
  if (first) {
    if (target.closest("footer")) byId("toolbar").scrollIntoView();
    turnTo(Number(first), "pushState");
  } else if (fold) {
    if (!unfolded.delete(fold)) unfolded.add(fold);
    if (shown) show(shown);
  }
};
onpopstate = followAddress;
followAddress();
