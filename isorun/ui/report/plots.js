// The plots of the settings that the filter leaves.

const MOST_OTHER_CURVES = 100;
const MOST_MARKS = 1500;
const MOST_PANELS = 12;
const MOST_LINES = 300;
const SHADES = ["#0b2a6b", "#2456b3", "#5b8ddb", "#a9c4ee", "#d5dfec"];

// The mean of its finished runs. If it has none, as far as a pruned one got.
function scoreOf(setting) {
  if (setting.objective) return mean(setting.objective);
  return setting.runs.find((run) => run.status === "pruned" && isNumber(run.objective))?.objective ?? null;
}

const scored = (shown) => shown.filter((one) => scoreOf(one) !== null).sort((a, b) => sign * (scoreOf(a) - scoreOf(b)));

// Each param that varies, with a position from 0 to 1 for each of its values.
function axesOf(some) {
  const axes = paramsOf(some).map((name) => axisFor(name, some.map((setting) => own(setting.params, name))));
  return axes.filter((axis) => axis.count > 1).slice(0, MOST_PANELS);
}

function axisFor(name, values) {
  const distinct = [...new Map(values.filter((value) => value !== null).map((value) => [asText(value), value])).values()];
  if (!distinct.every(isNumber)) {
    const texts = distinct.map(asText).sort(collator.compare);
    const places = new Map(texts.map((text, at) => [text, at / Math.max(1, texts.length - 1)]));
    return { name, count: texts.length, place: (value) => places.get(asText(value)) ?? null, ticks: sample(texts, 12) };
  }
  distinct.sort((a, b) => a - b);
  const [low, high] = [distinct[0], distinct.at(-1)];
  const isLog = low > 0 && high / low >= 8 && distinct[distinct.length >> 1] < low + (high - low) / 2.2;
  const scale = isLog ? Math.log : (value) => value;
  const place = (value) => (value === null ? null : (scale(value) - scale(low)) / (scale(high) - scale(low) || 1));
  const even = [0, 1, 2, 3, 4].map((at) => (isLog ? low * (high / low) ** (at / 4) : low + ((high - low) * at) / 4));
  return { name, count: distinct.length, place, ticks: distinct.length <= 6 ? distinct : even.map((value) => Number(value.toPrecision(isLog ? 1 : 2))) };
}

const tickText = (value) => plain(short(value).slice(0, 18));

function drawCurves(shown) {
  const metric = byId("metric").value;
  const withCurve = (some) => runsOf(some).filter((run) => Object.hasOwn(run.curves, metric));
  const others = byId("others").checked ? sample(withCurve(shown.filter((one) => !one.ticked)), MOST_OTHER_CURVES) : [];
  const ticked = shown.filter((one) => one.ticked);
  const traces = [
    ...curveTraces(others, { color: "#c3cbd5", width: 1 }, {}),
    ...ticked.flatMap((setting, at) => curveTraces(withCurve([setting]), { color: PALETTE[at % PALETTE.length], width: 1.8 }, { name: plain(setting.label) })),
  ];
  plot("curves", traces, { yaxis: { type: byId("log").checked ? "log" : "linear" }, legend: { orientation: "h", y: -0.1, tracegroupgap: 0, font: { size: 11 } } });
}

// Many runs share a trace, with a gap between them. One that was stopped early is dotted, and ends in a cross.
function curveTraces(runs, line, { name }) {
  const curve = (run) => run.curves[byId("metric").value];
  const common = { name, legendgroup: name, showlegend: false, hovertemplate: "%{text}<br>%{y} at %{x}<extra></extra>" };
  const lines = [...groupBy(runs, (run) => Boolean(run.stopped))].map(([isStopped, some], at) => {
    const each = (value) => some.flatMap((run) => [...value(run), null]);
    const repeated = (value) => each((run) => curve(run)[0].map(() => value(run)));
    const points = { x: each((run) => curve(run)[0]), y: each((run) => curve(run)[1]), text: repeated((run) => plain(run.label)), customdata: repeated((run) => run.id) };
    return { ...common, ...points, mode: "lines", line: { ...line, dash: isStopped ? "dot" : "solid" }, showlegend: Boolean(name) && at === 0 };
  });
  const marked = runs.filter((run) => run.stopped || curve(run)[0].length === 1);
  const ends = { x: marked.map((run) => curve(run)[0].at(-1)), y: marked.map((run) => curve(run)[1].at(-1)), text: marked.map((run) => plain(run.label)) };
  const marker = { color: name ? line.color : GREY, size: 6, symbol: marked.map((run) => (run.stopped ? "x" : "circle")) };
  return [...lines, { ...common, ...ends, customdata: marked.map((run) => run.id), mode: "markers", marker }];
}

function drawProgress(shown) {
  const runs = runsOf(shown).filter((run) => run.attempts.at(-1)?.ended).sort((a, b) => a.attempts.at(-1).ended - b.attempts.at(-1).ended);
  const hasGpus = runs.some((run) => run.attempts[0].gpus.length);
  const cost = (run) => run.attempts.reduce((sum, one) => sum + ((one.ended ?? one.started) - one.started) * (hasGpus ? one.gpus.length : 1), 0);
  const total = runs.reduce((sum, run) => sum + cost(run), 0);
  const [unit, seconds] = total >= 3600 ? ["hours", 3600] : total >= 300 ? ["minutes", 60] : ["seconds", 1];
  const [points, steps] = [[], []];
  let spent = 0;
  for (const run of runs) {
    spent += cost(run) / seconds;
    if (!isNumber(run.objective) || !["ok", "pruned"].includes(run.status)) continue;
    points.push({ run, x: spent, y: run.objective });
    const isSound = run.status === "ok" && !run.warnings.some((one) => one.kind === "diverged");
    if (isSound && !(sign * steps.at(-1)?.y <= sign * run.objective)) steps.push(points.at(-1));
  }
  if (points.length < 2) return hide("progress");
  const best = [...steps, ...steps.slice(-1).map((last) => ({ ...last, x: spent }))];
  const line = { x: best.map((one) => one.x), y: best.map((one) => one.y), mode: "lines", line: { shape: "hv", color: PALETTE[0] }, name: "best finished run", hoverinfo: "skip" };
  const dots = marks([...new Set([...steps, ...sample(points, MOST_MARKS)])].map((one) => ({ ...one, status: one.run.status, id: one.run.id, label: one.run.label })));
  plot("progress", [...dots, line], { xaxis: { title: { text: hasGpus ? `GPU ${unit}` : `${unit} of training`, standoff: 6 } }, yaxis: { title: { text: plain(objectiveTitle) } }, legend: { orientation: "h", y: -0.22, tracegroupgap: 0 } });
}

function marks(points, more = {}) {
  return [...groupBy(points, (one) => one.status)].sort(([status]) => (status === "ok" ? 1 : -1)).map(([status, some]) => ({
    x: some.map((one) => one.x),
    y: some.map((one) => one.y),
    text: some.map((one) => plain(one.label)),
    customdata: some.map((one) => one.id),
    name: status,
    legendgroup: status,
    mode: "markers",
    marker: { color: COLOURS[status], size: points.length > 200 ? 4 : 7, symbol: status === "ok" ? "circle" : "x" },
    hovertemplate: "%{text}<br>%{y}<extra></extra>",
    ...more,
  }));
}

function drawAgainstParams(shown) {
  const all = scored(shown);
  const kept = byId("better").checked ? all.slice(0, Math.ceil(all.length / 2)) : all;
  const axes = axesOf(all);
  if (!axes.length) return hide("against");
  const some = sample(kept, Math.floor(MOST_MARKS / axes.length));
  byId("against-note").textContent = some.length < kept.length ? `The best and a sample: ${some.length} of ${kept.length.toLocaleString()} settings.` : "";
  const columns = Math.min(axes.length, 4);
  const rows = Math.ceil(axes.length / columns);
  const layout = { grid: { rows, columns, pattern: "independent", xgap: 0.16, ygap: 0.35 }, height: 40 + 220 * rows, showlegend: false };
  const traces = axes.flatMap((axis, at) => {
    const n = at ? at + 1 : "";
    layout[`xaxis${n}`] = { title: { text: plain(axis.name), standoff: 6 }, tickvals: axis.ticks.map(axis.place), ticktext: axis.ticks.map(tickText), range: [-0.1, 1.1], zeroline: false };
    layout[`yaxis${n}`] = { title: { text: at % columns ? "" : plain(objectiveTitle) }, zeroline: false };
    const points = some.map((one) => ({ x: axis.place(own(one.params, axis.name)), y: scoreOf(one), status: one.objective ? "ok" : "pruned", id: one.ids[0], label: one.label }));
    return marks(points, { xaxis: `x${n}`, yaxis: `y${n}` });
  });
  plot("against", traces, layout);
}

// Drawn as plain lines, since Plotly's own kind needs WebGL, which a remote desktop often lacks.
function drawParallel(shown) {
  const all = scored(shown);
  const params = axesOf(all);
  if (params.length < 2) return hide("parallel");
  const some = sample(all, MOST_LINES);
  const axes = [...params, axisFor(objectiveTitle, some.map(scoreOf))];
  const places = (one) => axes.map((axis, at) => axis.place(at < params.length ? own(one.params, axis.name) : scoreOf(one)));
  const shades = groupBy(some.entries(), ([at]) => Math.floor(Math.sqrt(at / some.length) * SHADES.length));
  const traces = [...shades].reverse().map(([shade, entries]) => {
    const each = (value) => entries.flatMap(([, one]) => [...value(one), null]);
    const marks = { text: each((one) => axes.map(() => plain(one.label))), customdata: each((one) => axes.map(() => one.ids[0])), hoverinfo: "text" };
    return { x: each(() => axes.keys()), y: each(places), ...marks, mode: "lines", line: { color: SHADES[shade], width: shade ? 1.2 : 2.2 } };
  });
  const label = (axis, x, value) => ({ x, y: axis.place(value), text: tickText(value), showarrow: false, xanchor: "left", bgcolor: "#ffffffc0", font: { size: 11 } });
  const annotations = axes.flatMap((axis, x) => axis.ticks.filter((value) => Math.abs(axis.place(value) - 0.5) < 0.56).map((value) => label(axis, x, value)));
  const xaxis = { tickvals: [...axes.keys()], ticktext: axes.map((axis) => plain(axis.name)), gridcolor: "#52606d", zeroline: false, range: [-0.1, axes.length - 0.8] };
  plot("parallel", traces, { xaxis, yaxis: { visible: false, range: [-0.08, 1.08] }, annotations, showlegend: false });
}

function drawTimeline(shown) {
  const all = runsOf(shown).flatMap((run) => run.attempts.map((attempt) => ({ ...attempt, id: run.id, label: run.label })));
  const attempts = all.sort((a, b) => a.started - b.started).slice(-MOST_MARKS);
  if (!attempts.length) return hide("timeline");
  byId("timeline-note").textContent = attempts.length < all.length ? `The last ${MOST_MARKS} attempts.` : "";
  const manyNodes = new Set(attempts.map((attempt) => attempt.node)).size > 1;
  const laneEnds = new Map(); // runs that share a GPU get a row each
  const bars = attempts.flatMap((attempt) => {
    const ended = attempt.ended ?? (attempt.status === "running" ? data.written : attempt.started);
    return (attempt.gpus.length ? attempt.gpus.map((index) => `GPU ${index}`) : ["CPU"]).map((place) => {
      const rowName = (row) => plain(`${manyNodes ? `${attempt.node} ` : ""}${place}${row > 1 ? ` (${row})` : ""}`);
      let row = 1;
      while (laneEnds.get(rowName(row)) > attempt.started) row += 1;
      laneEnds.set(rowName(row), ended);
      return { ...attempt, lane: rowName(row), length: (ended - attempt.started) * 1000 };
    });
  });
  const local = (seconds) => new Date(seconds * 1000 - new Date(seconds * 1000).getTimezoneOffset() * 60000).toISOString().slice(0, -1);
  const traces = [...groupBy(bars, (bar) => bar.status)].map(([status, some]) => ({
    type: "bar",
    orientation: "h",
    name: status,
    y: some.map((bar) => bar.lane),
    base: some.map((bar) => local(bar.started)),
    x: some.map((bar) => bar.length),
    customdata: some.map((bar) => bar.id),
    hovertext: some.map((bar) => `${plain(bar.label)}<br>${ending(bar)}`),
    hoverinfo: "text",
    marker: { color: COLOURS[status] ?? GREY, line: { color: "white", width: attempts.length < 300 ? 1 : 0 } },
  }));
  const lanes = [...laneEnds.keys()].sort(collator.compare).reverse();
  plot("timeline", traces, { barmode: "overlay", height: 90 + 30 * lanes.length, xaxis: { type: "date" }, yaxis: { categoryarray: lanes, automargin: true }, showlegend: true });
}
