// What all parts of the report share. Users' text enters the page only as text nodes, and Plotly's labels only through `plain`.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
for (const [id, run] of Object.entries(data.runs)) run.id = id;
// A setting is the runs that differ only in their seed. They come ranked.
const settings = data.groups.map((group, at) => ({ ...group, at, runs: group.ids.map((id) => data.runs[id]) }));
const sign = data.objective?.goal === "max" ? -1 : 1;
const collator = new Intl.Collator(undefined, { numeric: true });

const GIB = 2 ** 30;
const PALETTE = ["#3867d6", "#e67e22", "#16a085", "#c0398b", "#8854d0", "#7f8c1d", "#0fb9e1", "#795548"];
const COLOURS = { ok: "#2e9e6b", pruned: "#9aa5b1", oom: "#e67e22", failed: "#c62828", timeout: "#8854d0", running: "#3867d6" };
const GREY = "#9aa5b1";

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const isNumber = (value) => typeof value === "number";
const own = (values, name) => (Object.hasOwn(values, name) ? values[name] : null);
const asText = (value) => (value === null ? "" : typeof value === "string" ? value : JSON.stringify(value));
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%{", "% {");
const short = (value, digits = 4) => (isNumber(value) ? String(Number(value.toPrecision(digits))) : asText(value));
// A mean over seeds comes as [mean, deviation, how many were averaged, how many lacked the value].
const spread = (parts) => (!parts ? "" : short(parts[0]) + (parts[1] === null ? "" : ` ± ${short(parts[1], 2)}`) + (parts[3] ? ` (n=${parts[2]})` : ""));
const mean = (parts) => (isNumber(parts?.[0]) ? parts[0] : null);
const size = (bytes) => (!bytes ? "" : bytes >= GIB ? `${(bytes / GIB).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`);
const duration = (s) => (!s ? "" : s < 90 ? `${short(s, 2)} s` : s < 5400 ? `${Math.round(s / 60)} min` : `${(s / 3600).toFixed(1)} h`);
const ending = (one) => (one.oom || one.stopped ? `${one.status} (${one.oom ?? one.stopped})` : one.status);
const objectiveTitle = data.objective ? `${data.objective.at} ${data.objective.metric}` : "";
const runsOf = (some) => some.flatMap((setting) => setting.runs);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) (groups.get(keyOf(item)) ?? groups.set(keyOf(item), []).get(keyOf(item))).push(item);
  return groups;
}

const tally = (runs) => [...groupBy(runs, (run) => run.status)].map(([status, some]) => (runs.length > 1 ? `${some.length} ${status}` : status)).join(", ");

// The first few, and then evenly from the rest, since a browser draws only so many marks at speed.
function sample(items, most) {
  if (items.length <= most) return items;
  const first = most >> 2;
  const stride = (items.length - first) / (most - first);
  return Array.from({ length: most }, (_, at) => items[at < first ? at : first + Math.floor((at - first) * stride)]);
}

// A mark's `customdata` is its run's id.
function plot(id, traces, layout) {
  const common = { margin: { l: 55, r: 12, t: 12, b: 40 }, font: { family: "system-ui, sans-serif", size: 12 }, hovermode: "closest" };
  const isNew = !byId(id).on;
  byId(id).parentElement.hidden = false;
  Plotly.react(id, traces, { ...common, ...layout }, { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] });
  if (isNew) byId(id).on("plotly_click", ({ points }) => points[0].customdata && showDetails(points[0].customdata));
}

function hide(id) {
  byId(id).parentElement.hidden = true;
}
