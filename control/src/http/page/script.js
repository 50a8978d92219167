// @ts-check
// Polls status.json for one page of listeners. Every name reaches the document as a text node.

/**
 * @typedef {Record<string, number>} ByCause
 * @typedef {{bytes_to_backend: number, bytes_to_client: number, connections_active: number,
 *   connections_total: number, udp_flows_active?: number, udp_flows_total?: number}} Counts
 * @typedef {Counts & {name: string, address: string, state: string, weight: number, backup: boolean,
 *   drained: boolean, errors: ByCause, last_failure: ?{reason: string, age_seconds: number}}} Backend
 * @typedef {{name: string, balance: string, health: ?string, connections_queued: number,
 *   backends_available: number, unresolved: Record<string, string>, backends: Backend[]}} Pool
 * @typedef {Counts & {name: string, listen: string[], path?: string, pool: ?string, sni?: Record<string, string>,
 *   connection_errors: ByCause, datagrams_dropped: ByCause}} Listener
 * @typedef {Counts & {listeners: number, backends: number, backends_available: number,
 *   connection_errors: number, datagrams_dropped: number}} Totals
 * @typedef {{version: string, state: string, uptime_seconds: number, engine: string, workers: number,
 *   engine_fallback_reason: ?string, config: {last_reload_error: ?string, restart_needed: string[]},
 *   kubernetes: ?{from_state_file: boolean, last_updated: ?string},
 *   totals: Totals, listeners_matched: number, listeners: Listener[], pools: Pool[]}} Status
 * @typedef {{time: number, count: number, points: number[]}} Series
 */

const PAGE_SIZE = 25;
const FOLDED_BACKENDS = 8;
const POLL_MS = 1000;
const MAX_POINTS = 120;
/** The CSS class of each state. Any other state is "bad". @type {Record<string, string>} */
const TONES = { serving: "good", up: "good", draining: "warn", stopping: "warn", ejected: "warn", checking: "quiet",
  removed: "quiet" };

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
    .then((response) => response.json())
    .catch(() => null);
  if (thisPoll !== latestPoll) return;
  timer = setTimeout(poll, POLL_MS);
  document.body.classList.toggle("stale", !status);
  if (!status) {
    byId("state").replaceChildren(pill("unreachable"));
    byId("notices").replaceChildren(element("p", "notice bad", "Ringway does not answer. These are its last figures."));
  } else if (offset > 0 && status.listeners.length === 0) {
    turnTo(0);
  } else {
    show(status);
  }
}

/** Records the figures of `status`, and redraws the page. @param {Status} status */
function show(status) {
  const { totals, config, listeners_matched: matched } = status;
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
  const errors = rate("errors", totals.connection_errors + totals.datagrams_dropped);
  const overview = [
    tile("New connections and flows", "blue", rate("begun", begun(totals)), (value) => `${short(value)}/s`),
    tile("Open now", "violet", level("open", active(totals)), short),
    tile("Throughput", "good", rate("bytes", bytes(totals)), bitRate),
    tile("Errors and drops", errors.some(Boolean) ? "bad" : "quiet", errors, (value) => `${short(value)}/s`),
  ];
  const pools = new Map(status.pools.map((pool) => [pool.name, pool]));
  const cards = status.listeners.map((listener) => {
    const names = new Set([...(listener.pool ? [listener.pool] : []), ...Object.values(listener.sni ?? {})]);
    return card(listener, [...names].flatMap((name) => pools.get(name) ?? []));
  });

  // Redrawing would clear the selection of someone who is copying an address.
  if (document.activeElement !== byId("match") && getSelection()?.type === "Range") return;
  const focused = document.activeElement?.id;
  byId("state").replaceChildren(pill(status.state));
  byId("about").textContent =
    `v${status.version} · ${status.engine} · ${counted(status.workers, "worker")} · up ${duration(now)} · ` +
    `${totals.backends_available.toLocaleString("en")} of ${counted(totals.backends, "backend")} available`;
  byId("notices").replaceChildren(...notices.map(([tone, what, detail]) => element("p", `notice ${tone}`, `${what}: ${detail}`)));
  byId("overview").replaceChildren(...overview);
  byId("listeners").replaceChildren(...(cards.length ? cards : [element("p", "quiet", "No listener matches.")]));
  const isPaged = matched > PAGE_SIZE;
  byId("count").textContent = (isPaged ? `${offset + 1}–${offset + cards.length} of ` : "") + counted(matched, "listener");
  Object.assign(byId("previous"), { hidden: !isPaged, disabled: offset === 0 });
  Object.assign(byId("next"), { hidden: !isPaged, disabled: offset + PAGE_SIZE >= matched });
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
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
  const [first, ...others] = pools.map((pool) => section(listener, pool));
  const head = element("div", "head",
    element("div", "", element("h2", "", listener.name), element("code", "", listener.listen.join("  ")),
      listener.path ? element("div", "quiet", `${listener.path} path`) : "", first?.about ?? ""),
    measure(short(active(listener)), "open"),
    measure(latest(arrivals, short), "new/s"),
    measure(latest(throughput, bitRate), "throughput"),
    chart(throughput, "good"));

  const errors = [causes(listener.connection_errors, "Connection errors: "), causes(listener.datagrams_dropped, "Datagrams dropped: ")];
  return element("article", "card", head, ...(first?.body ?? []),
    ...others.flatMap(({ about, body }) => [element("div", "foot", about), ...body]),
    ...errors.filter(Boolean).map((text) => element("div", "foot quiet", text)));
}

/** Builds the part of a listener's card that shows one of its pools. @param {Listener} listener @param {Pool} pool */
function section(listener, pool) {
  const check = pool.health ? `${pool.health} check` : "no active check";
  const all = pool.backends.filter((backend) => backend.state !== "removed").length;
  const tone = pool.backends_available === 0 ? "bad" : pool.backends_available < all ? "warn" : "good";
  const names = Object.entries(listener.sni ?? {}).filter(([, to]) => to === pool.name).map(([name]) => name);
  if (listener.sni && listener.pool === pool.name) names.push("other names");
  const purpose = names.length ? ` for ${names.join(", ")}` : "";
  const about = element("div", "quiet", `pool ${pool.name}${purpose} · ${pool.balance} · ${check} · `);
  about.append(element("span", tone, `${pool.backends_available} of ${all} available`));
  if (pool.connections_queued) about.append(element("span", "warn", ` · ${pool.connections_queued} queued`));

  const isFolded = pool.backends.length > FOLDED_BACKENDS && !unfolded.has(pool.name);
  const unhealthyFirst = () => [...pool.backends].sort((a, b) => Number(a.state === "up") - Number(b.state === "up"));
  const shown = isFolded ? unhealthyFirst().slice(0, FOLDED_BACKENDS) : pool.backends;
  const headings = ["Backend", "State", "Weight", "Open", "New/s", "Throughput", "", "Last failure"];
  const table = element("table", "",
    element("tr", "", ...headings.map((heading) => element("th", "", heading))),
    ...shown.map((backend) => row(pool, backend)));

  const body = [element("div", "rows", table),
    ...(pool.backends.length > FOLDED_BACKENDS ? [element("div", "foot", foldButton(listener, pool, isFolded))] : []),
    ...Object.entries(pool.unresolved).map(([name, why]) => element("div", "foot bad", `${name} does not resolve: ${why}`))];
  return { about, body };
}

/** Builds a backend's table row. @param {Pool} pool @param {Backend} backend */
function row(pool, backend) {
  const key = JSON.stringify([pool.name, backend.name]);
  const throughput = rate(`backend bytes ${key}`, bytes(backend));
  const marks = [!backend.name.endsWith(backend.address) && backend.address, backend.backup && "backup",
    backend.drained && backend.state !== "draining" && "drained"];
  const failure = backend.last_failure;
  const failures = [failure && `${failure.reason}, ${duration(failure.age_seconds)} ago`, causes(backend.errors, "")];
  const cells = [
    element("span", "", `${backend.name} `, element("code", "", marks.filter(Boolean).join(" · "))),
    pill(backend.state),
    `${backend.weight}`,
    short(active(backend)),
    latest(rate(`backend begun ${key}`, begun(backend)), short),
    latest(throughput, bitRate),
    chart(throughput, "blue"),
    element("span", ["down", "ejected"].includes(backend.state) ? "bad" : "quiet", failures.filter(Boolean).join(" · ") || "–"),
  ];
  return element("tr", "", ...cells.map((cell) => element("td", "", cell)));
}

/**
 * Builds the button that shows or hides the rest of a long pool.
 * @param {Listener} listener @param {Pool} pool @param {boolean} isFolded
 */
function foldButton(listener, pool, isFolded) {
  const button = element("button", "", isFolded ? `Show all ${pool.backends.length} backends` : "Show fewer");
  button.id = `fold ${JSON.stringify([listener.name, pool.name])}`;
  button.onclick = () => {
    if (!unfolded.delete(pool.name)) unfolded.add(pool.name);
    poll();
  };
  return button;
}

/** Records a counter, and returns the history of its growth per second. @param {string} key @param {number} count */
function rate(key, count) {
  // A counter falls when a listener is removed.
  return track(key, count, (last) => (last ? [Math.max(0, count - last.count) / (now - last.time)] : []));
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
  const shape = (/** @type {string} */ tag, /** @type {Record<string, string>} */ attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  };
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", class: tone, "aria-hidden": "true" });
  if (points.length < 2) return svg;
  const step = 100 / Math.max(points.length - 1, 20);
  const peak = Math.max(...points) || 1;
  const start = 100 - step * (points.length - 1);
  const line = points.map((value, index) => `${start + step * index},${96 - (86 * value) / peak}`).join(" ");
  svg.append(shape("polygon", { points: `${start},100 ${line} 100,100` }), shape("polyline", { points: line }));
  return svg;
}

/**
 * Builds an element. A string among the children becomes a text node.
 * @param {string} tag @param {string} className @param {(Node | string)[]} children
 */
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const pill = (/** @type {string} */ state) => element("span", `pill ${TONES[state] ?? "bad"}`, state);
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

/** Shows the page that starts at the listener with this index. @param {number} first */
function turnTo(first) {
  offset = first;
  poll();
}

byId("toolbar").onsubmit = (event) => event.preventDefault();
byId("toolbar").oninput = () => turnTo(0);
byId("previous").onclick = () => turnTo(Math.max(0, offset - PAGE_SIZE));
byId("next").onclick = () => turnTo(offset + PAGE_SIZE);
poll();
