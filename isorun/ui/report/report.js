// Draws the report. Users' text enters the page only as text nodes, and Plotly's labels only through `plain`.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const runs = Object.entries(data.runs);
const GIB = 2 ** 30;
const PALETTE = ["#3867d6", "#e67e22", "#16a085", "#c0398b", "#8854d0", "#7f8c1d", "#0fb9e1", "#795548"];
const COLOURS = {
  ok: "#2e9e6b",
  pruned: "#8fbfa8",
  oom: "#e67e22",
  failed: "#c62828",
  timeout: "#8854d0",
  running: "#3867d6",
};
const GREY = "#9aa5b1";

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%{", "% {");
const short = (value, digits = 4) => (typeof value === "number" ? String(Number(value.toPrecision(digits))) : value);
const spread = (pair) => (!pair ? "" : pair[1] === null ? short(pair[0]) : `${short(pair[0])} ± ${short(pair[1], 2)}`);
const size = (bytes) => (!bytes ? "" : bytes >= GIB ? `${(bytes / GIB).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`);
const duration = (s) => (!s ? "" : s < 90 ? `${short(s, 2)} s` : s < 5400 ? `${Math.round(s / 60)} min` : `${(s / 3600).toFixed(1)} h`);
const ending = (one) => (one.oom ? `oom (${one.oom})` : one.status);

function tally(some) {
  const counts = new Map();
  for (const run of some) counts.set(run.status, (counts.get(run.status) ?? 0) + 1);
  return [...counts].map(([status, count]) => (some.length > 1 ? `${count} ${status}` : status)).join(", ");
}

function plot(id, traces, layout) {
  const common = { margin: { l: 55, r: 12, t: 12, b: 40 }, font: { family: "system-ui, sans-serif", size: 12 }, hovermode: "closest" };
  return Plotly.react(id, traces, { ...common, ...layout }, { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] });
}

// Ranking

const groups = data.groups.map((group, at) => ({ ...group, at, runs: group.ids.map((id) => data.runs[id]), ticked: at < 5 }));
const mean = (pair) => (typeof pair?.[0] === "number" ? pair[0] : null);
const peak = (group) => Math.max(...group.runs.map((run) => run.peak ?? 0));
const time = (group) => group.runs.reduce((sum, run) => sum + (run.seconds ?? 0), 0);
const warnings = (group) => [...new Set(group.runs.flatMap((run) => run.warnings.map((one) => one.kind)))].join(", ");
const columns = [
  { name: "#", value: (group) => group.at, text: (group) => (group.objective ? group.at + 1 : "") },
  { name: "run", value: (group) => group.label, style: "text" },
  { name: "status", value: (group) => tally(group.runs), style: "text" },
  ...(data.objective
    ? [{ name: `${data.objective.at} ${data.objective.metric}`, value: (group) => mean(group.objective), text: (group) => spread(group.objective) }]
    : []),
  ...data.columns.map((name, at) => ({ name, value: (group) => mean(group.metrics[at]), text: (group) => spread(group.metrics[at]) })),
  { name: "time", value: time, text: (group) => duration(time(group)) },
  { name: "peak memory", value: peak, text: (group) => size(peak(group)) },
  { name: "warnings", value: warnings, style: "text warning" },
];

function buildRanking() {
  for (const group of groups) {
    const tick = element("input", { type: "checkbox", checked: group.ticked, ariaLabel: "Draw" });
    tick.onchange = () => {
      group.ticked = tick.checked;
      drawCurves();
    };
    const cells = columns.map((column) => element("td", { className: column.style ?? "" }, (column.text ?? column.value)(group)));
    cells[2].classList.toggle("bad", group.runs.some((run) => run.error));
    group.row = element("tr", {}, element("td", { className: "text" }, tick), ...cells);
  }
  const headings = columns.map((column) => {
    const heading = element("th", { className: column.style?.split(" ")[0] ?? "" }, column.name);
    heading.onclick = () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      sortRanking(column, sign);
    };
    return heading;
  });
  byId("ranking").tHead.append(element("tr", {}, element("th"), ...headings));
  sortRanking(columns[0], 1);
}

function sortRanking(column, sign) {
  const collator = new Intl.Collator(undefined, { numeric: true });
  const compare = (a, b) => (a === null || b === null ? (a === null) - (b === null) : sign * (typeof a === "string" ? collator.compare(a, b) : a - b));
  const body = byId("ranking").tBodies[0];
  for (const group of [...groups].sort((a, b) => compare(column.value(a), column.value(b)))) body.append(group.row);
}

// Plots

function drawCurves() {
  const metric = byId("metric").value;
  const traces = groups
    .filter((group) => group.ticked)
    .flatMap((group, at) =>
      group.runs
        .filter((run) => Object.hasOwn(run.curves, metric))
        .map((run, seed) => ({
          x: run.curves[metric][0],
          y: run.curves[metric][1],
          mode: run.curves[metric][0].length > 1 ? "lines" : "markers",
          name: plain(group.label),
          legendgroup: group.at,
          showlegend: seed === 0,
          line: { color: PALETTE[at % PALETTE.length], width: 1.6 },
          hovertemplate: `${plain(run.label)}<br>%{y} at %{x}<extra></extra>`,
        })),
    );
  plot("curves", traces, { yaxis: { type: byId("log").checked ? "log" : "linear" }, legend: { orientation: "h", y: -0.12 } });
}

function drawMemory() {
  const run = data.runs[byId("run").value];
  const traces = [];
  let offset = 0;
  for (const [at, attempt] of (run?.attempts ?? []).entries()) {
    const end = offset + Math.max(attempt.seconds.at(-1) ?? 0, (attempt.ended ?? attempt.started) - attempt.started);
    const colour = COLOURS[attempt.status] ?? GREY;
    const x = attempt.seconds.map((seconds) => offset + seconds);
    traces.push({ x, y: attempt.bytes.map((bytes) => bytes / GIB), mode: "lines", fill: "tozeroy", line: { color: colour }, name: `attempt ${at + 1}` });
    if (attempt.limit) {
      const name = attempt.gpus.length ? "GPU" : "host_memory";
      traces.push({ x: [offset, end], y: [attempt.limit / GIB, attempt.limit / GIB], mode: "lines", line: { color: "#52606d", dash: "dash", width: 1 }, name });
    }
    const mark = { mode: "markers+text", cliponaxis: false, hoverinfo: "skip" };
    if (attempt.oom) {
      traces.push({ ...mark, x: [end], y: [(attempt.limit ?? attempt.peak ?? 0) / GIB], text: ["OOM"], textposition: "top center", marker: { symbol: "x", size: 11, color: COLOURS.failed } });
    } else if (attempt.status === "ok" && run.attempts[at - 1]?.oom) {
      traces.push({ ...mark, x: [(offset + end) / 2], y: [(attempt.peak ?? 0) / GIB], text: ["recovered"], textposition: "top center", marker: { size: 8, color: colour } });
    }
    offset = end;
  }
  plot("memory", traces, { showlegend: false, xaxis: { title: { text: "seconds" } }, yaxis: { title: { text: "GiB" }, rangemode: "tozero" } });
  byId("attempts").replaceChildren(
    ...(run?.attempts ?? []).map((attempt, at) => element("li", { title: attempt.error ?? "" }, `${at + 1}. ${ending(attempt)}: ${attempt.reason}`)),
    ...(run?.warnings ?? []).map((warning) => element("li", { className: "warning" }, warning.text)),
  );
}

function drawTimeline() {
  const attempts = runs.flatMap(([id, run]) => run.attempts.map((attempt) => ({ ...attempt, id, label: run.label })));
  const manyNodes = new Set(attempts.map((attempt) => attempt.node)).size > 1;
  const laneEnds = new Map(); // runs that share a GPU get a row each
  const byStatus = new Map();
  for (const attempt of attempts.sort((a, b) => a.started - b.started)) {
    const ended = attempt.ended ?? (attempt.status === "running" ? data.written : attempt.started);
    for (const place of attempt.gpus.length ? attempt.gpus.map((index) => `GPU ${index}`) : ["CPU"]) {
      const rowName = (row) => plain(`${manyNodes ? `${attempt.node} ` : ""}${place}${row > 1 ? ` (${row})` : ""}`);
      let row = 1;
      while (laneEnds.get(rowName(row)) > attempt.started) row += 1;
      laneEnds.set(rowName(row), ended);
      if (!byStatus.has(attempt.status)) byStatus.set(attempt.status, []);
      byStatus.get(attempt.status).push({ ...attempt, lane: rowName(row), length: (ended - attempt.started) * 1000 });
    }
  }
  const local = (seconds) => new Date(seconds * 1000 - new Date(seconds * 1000).getTimezoneOffset() * 60000).toISOString().slice(0, -1);
  const traces = [...byStatus].map(([status, bars]) => ({
    type: "bar",
    orientation: "h",
    name: status,
    y: bars.map((bar) => bar.lane),
    base: bars.map((bar) => local(bar.started)),
    x: bars.map((bar) => bar.length),
    customdata: bars.map((bar) => bar.id),
    hovertext: bars.map((bar) => `${plain(bar.label)}<br>${ending(bar)}`),
    hoverinfo: "text",
    marker: { color: COLOURS[status] ?? GREY, line: { color: "white", width: attempts.length < 300 ? 1 : 0 } },
  }));
  const lanes = [...laneEnds.keys()].sort(new Intl.Collator(undefined, { numeric: true }).compare).reverse();
  const layout = { barmode: "overlay", height: 90 + 30 * lanes.length, xaxis: { type: "date" }, yaxis: { categoryarray: lanes, automargin: true }, showlegend: true };
  plot("timeline", traces, layout).then((drawn) =>
    drawn.on("plotly_click", (click) => {
      byId("run").value = click.points[0].customdata;
      drawMemory();
    }),
  );
}

// The page

function listFailures() {
  const failed = runs.filter(([, run]) => run.error);
  byId("failures").hidden = !failed.length;
  for (const [id, run] of failed) {
    const title = element("summary", {}, element("b", {}, `${id.slice(0, 8)} ${run.label}: `), element("span", { className: "bad" }, run.error));
    byId("failures").append(element("details", { open: failed.length <= 3 }, title, element("pre", {}, run.tail), run.log));
  }
}

document.title = byId("title").textContent = data.title;
byId("summary").textContent = `${runs.length} runs: ${tally(runs.map(([, run]) => run))}. Written ${new Date(data.written * 1000).toLocaleString()}.`;
byId("metric").append(...data.curves.map((name) => element("option", { value: name }, name)));
const started = runs.filter(([, run]) => run.attempts.length).sort(([, a], [, b]) => b.attempts.length - a.attempts.length);
byId("run").append(...started.map(([id, run]) => element("option", { value: id }, run.label)));
byId("metric").onchange = byId("log").onchange = drawCurves;
byId("run").onchange = drawMemory;
buildRanking();
listFailures();
drawCurves();
drawMemory();
drawTimeline();
