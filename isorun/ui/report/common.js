// What all parts of the report share. Users' text enters the page only as text nodes, and Plotly's labels only through `plain`.
"use strict";

const byId = (id) => document.getElementById(id);
const collator = new Intl.Collator(undefined, { numeric: true });

const GIB = 2 ** 30;
const PALETTE = ["#4a7be0", "#e67e22", "#16a085", "#d04a9b", "#9b6be0", "#8f9c2d", "#0fb9e1", "#a1785f"];
const GREY = "#8d98a5";
const COLOURS = { ok: "#2e9e6b", flawed: "#c99700", pruned: GREY, diverged: "#e0457b", oom: "#e67e22", failed: "#d93636", timeout: "#9b6be0", running: "#4a7be0" };
const SYMBOLS = { ok: "circle", flawed: "circle-open", diverged: "triangle-up" };
const STATE_NAMES = { flawed: "lost a seed, or misses a requirement" };

// What the reader has chosen. It outlasts filtering, and the updates of a live page.
const choices = { ticks: new Map(), untouched: true, sorts: new Map(), columns: new Map(), rowCounts: new Map(), run: null };

let data;

// A row is one run, or the seeds of one setting. Its values are by the key of their column.
function load(sent) {
  data = sent;
  for (const [key, run] of Object.entries(data.runs)) run.key = key;
  for (const table of data.tables) {
    table.title = [table.source, table.name].filter(Boolean).join(": ");
    table.sign = table.objective?.goal === "max" ? -1 : 1;
    const byColumn = (list) => new Map(table.columns.map((column, at) => [column.key, list[at]]));
    table.rows = table.rows.map((row) => ({
      ...row,
      table,
      key: row.runs[0],
      label: [table.source, row.label].filter(Boolean).join(" "),
      runs: row.runs.map((key) => data.runs[key]),
      values: byColumn(row.values),
      cells: byColumn(row.cells),
    }));
  }
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Keeps the reader's choice, if that is still on offer.
function offer(select, options, usual) {
  const before = select.value;
  const signature = JSON.stringify(options);
  if (select.dataset.options !== signature) select.replaceChildren(...options.map(([value, text]) => element("option", { value }, text)));
  select.dataset.options = signature;
  const has = (wanted) => options.some(([value]) => value === wanted);
  select.value = select.dataset.chosen && has(before) ? before : has(usual) ? usual : options[0]?.[0];
}

const isNumber = (value) => typeof value === "number";
const valueOf = (row, key) => row.values.get(key) ?? null;
const asText = (value) => (value === null ? "" : typeof value === "string" ? value : JSON.stringify(value));
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%{", "% {");
const short = (value) => (!isNumber(value) ? asText(value) : value && Math.abs(value) < 1e-3 ? Number(value.toPrecision(4)).toExponential() : String(Number(value.toPrecision(4))));
const runsOf = (rows) => rows.flatMap((row) => row.runs);
const columnsOf = (rows) => [...new Map([...new Set(rows.map((row) => row.table))].flatMap((table) => table.columns).map((column) => [column.key, column])).values()];
const objectiveTitle = (rows) => columnsOf(rows).find((column) => column.key === "objective")?.title ?? "";
const colourOf = (name) => getComputedStyle(document.body).getPropertyValue(name);
const isNarrow = () => innerWidth < 640;

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) (groups.get(keyOf(item)) ?? groups.set(keyOf(item), []).get(keyOf(item))).push(item);
  return groups;
}

const tally = (runs) => [...groupBy(runs, (run) => run.status)].map(([status, some]) => `${some.length.toLocaleString()} ${status}`).join(", ");

// Shortens long texts by what they have in common. One that would still look like another stays whole.
function tellApart(texts, most) {
  const long = [...new Set(texts)].filter((text) => text.length > most);
  let start = 0;
  while (long.length > 1 && long.every((text) => start < text.length && text[start] === long[0][start])) start += 1;
  const cut = (text) => {
    const from = Math.max(0, Math.min(start - 3, text.length - most));
    const rest = (from ? "…" : "") + text.slice(from);
    return rest.length > most + 1 ? `${rest.slice(0, most >> 1)}…${rest.slice(-(most >> 1))}` : rest;
  };
  const alike = groupBy(long, cut);
  return texts.map((text) => (text.length > most && alike.get(cut(text)).length === 1 ? cut(text) : text));
}

// Returns the first few, and then evenly from the rest, since a browser draws only so many marks at speed.
function sample(items, most) {
  if (items.length <= most) return items;
  const first = most >> 2;
  const stride = (items.length - first) / (most - first);
  return Array.from({ length: most }, (_, at) => items[at < first ? at : first + Math.floor((at - first) * stride)]);
}

// Returns a trace for each state. A point is {x, y, state, label, key}.
function marks(points, more = {}) {
  return [...groupBy(points, (point) => point.state)].sort(([state]) => (state === "ok" ? 1 : -1)).map(([state, some]) => ({
    x: some.map((point) => point.x),
    y: some.map((point) => point.y),
    text: some.map((point) => plain(point.label)),
    customdata: some.map((point) => point.key),
    name: STATE_NAMES[state] ?? state,
    legendgroup: state,
    mode: "markers",
    marker: { color: COLOURS[state] ?? GREY, size: points.length > 200 ? 4 : 7, symbol: SYMBOLS[state] ?? "x" },
    hovertemplate: "%{text}<br>%{y}<extra></extra>",
    ...more,
  }));
}

// A mark's `customdata` is its run's key. The reader's zoom stays for as long as `uirevision` does.
function plot(target, traces, layout) {
  const box = typeof target === "string" ? byId(target) : target;
  const themed = { paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", margin: { l: 55, r: 12, t: 12, b: 45 }, hovermode: "closest", uirevision: byId("stage").value, ...layout };
  themed.font = { family: "system-ui, sans-serif", size: 12, color: colourOf("--text") };
  themed.dragmode = isNarrow() ? false : "zoom"; // a finger must still scroll the page
  for (const name of new Set(["xaxis", "yaxis", ...Object.keys(layout).filter((key) => /^[xy]axis/.test(key))])) {
    themed[name] = { gridcolor: colourOf("--line"), zerolinecolor: colourOf("--line"), ...layout[name] };
  }
  const isNew = !box.on;
  if (box.closest("section")) box.closest("section").hidden = false;
  Plotly.react(box, traces, themed, { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] });
  if (isNew) box.on("plotly_click", ({ points }) => points[0].customdata && showDetails(points[0].customdata));
}

function hide(id) {
  byId(id).closest("section").hidden = true;
}

const titled = (text, more = {}) => ({ title: { text: plain(text), standoff: 6 }, ...more });
const LEGEND_BELOW = { orientation: "h", y: -0.2, yanchor: "top", tracegroupgap: 0, font: { size: 11 } };
