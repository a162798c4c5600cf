// Learning curves. That of a setting is the mean over its seeds, in a band of one standard deviation.

const MOST_OTHER_CURVES = 100;

const curveOf = (run) => (Object.hasOwn(run.curves, byId("metric").value) ? run.curves[byId("metric").value] : null);

function drawCurves(rows) {
  const ticked = data.tables.flatMap((table) => table.rows).filter((row) => choices.ticks.has(row.key));
  const names = [...new Set(runsOf([...rows, ...ticked]).flatMap((run) => Object.keys(run.curves)))];
  if (!names.length) return hide("curves");
  offer(byId("metric"), names.map((name) => [name, name]), rows[0]?.table.objective?.metric);
  const unticked = rows.filter((row) => !choices.ticks.has(row.key) && row.runs.some(curveOf));
  const others = byId("others").checked ? sample(unticked, MOST_OTHER_CURVES) : [];
  const labels = tellApart(ticked.map((row) => row.label), isNarrow() ? 36 : 70);
  const traces = [
    ...lineTraces(others.flatMap(linesOf), { color: colourOf("--faint"), width: 1 }),
    ...ticked.flatMap((row, at) => {
      const [lines, colour] = [linesOf(row), choices.ticks.get(row.key)];
      return [...lines.filter((line) => line.spread).map((line) => band(line, colour, row)), ...lineTraces(lines, { color: colour, width: 1.8 }, plain(labels[at]), row.key)];
    }),
  ];
  const axes = new Set(runsOf([...others, ...ticked]).filter(curveOf).map((run) => curveOf(run).axis));
  const yaxis = titled(byId("metric").value, { type: byId("log").checked ? "log" : "linear" });
  byId("curves-note").textContent = others.length && others.length < unticked.length ? `${others.length} of ${unticked.length.toLocaleString()} others.` : "";
  plot("curves", traces, { xaxis: titled([...axes].join(", or ")), yaxis, legend: LEGEND_BELOW, showlegend: true, uirevision: `${byId("stage").value} ${byId("metric").value} ${yaxis.type}` });
}

const wasCutShort = (run) => run.ending.includes("(") || !["ok", "running", "pending"].includes(run.status) || run.warnings.some((text) => text.startsWith("diverged"));

// The mean ends with the shortest seed, or it would seem to rise where a bad one stopped. The others go on alone.
function linesOf(row) {
  const runs = row.runs.filter(curveOf);
  const lines = runs.map((run) => ({ ...smoothed(curveOf(run), runs.length > 1), key: run.key, label: run.label, isStopped: wasCutShort(run) }));
  if (lines.length < 2) return lines;
  const [start, end] = [Math.max(...lines.map((line) => line.x[0])), Math.min(...lines.map((line) => line.x.at(-1)))];
  const xs = [...new Set([start, ...lines[0].x, end])].filter((x) => start <= x && x <= end).sort((a, b) => a - b);
  const columns = xs.map((x) => lines.map((line) => valueAt(line, x)));
  const means = columns.map((values) => (values.includes(null) ? null : values.reduce((a, b) => a + b) / values.length));
  const spread = columns.map((values, at) => (means[at] === null ? 0 : Math.sqrt(values.reduce((sum, value) => sum + (value - means[at]) ** 2, 0) / (values.length - 1))));
  // A thinned mean has no spikes, so there each seed is also drawn whole, unless the reader has asked for smoothing.
  const showsSeeds = !xs.length || (runs.some((run) => curveOf(run).mean_x) && !Number(byId("smoothing").value));
  const rests = lines.flatMap((line, at) => {
    if (showsSeeds) return [{ ...line, ...smoothed(curveOf(runs[at]), false), isRest: true }];
    if (line.x.at(-1) <= end && !line.isStopped) return [];
    const from = line.y.findLastIndex((y, index) => y !== null && line.x[index] <= end);
    return [{ ...line, x: line.x.slice(Math.max(0, from)), y: line.y.slice(Math.max(0, from)), isRest: true }];
  });
  return xs.length ? [{ x: xs, y: means, spread, key: row.key, label: `${row.label}, the mean of ${lines.length}`, isStopped: lines.every((line) => line.isStopped) }, ...rests] : rests;
}

function valueAt({ x: xs, y: ys }, x) {
  const next = xs.findIndex((other) => other >= x);
  if (xs[next] === x || ys[next] === null) return ys[next];
  return ys[next - 1] === null ? null : ys[next - 1] + ((ys[next] - ys[next - 1]) * (x - xs[next - 1])) / (xs[next] - xs[next - 1]);
}

// An exponential moving average, without a bias at its start. A thinned curve's extremes are only for drawing as they are.
function smoothed(curve, isAveraged) {
  const weight = Number(byId("smoothing").value);
  const { x, y } = (weight || isAveraged) && curve.mean_x ? { x: curve.mean_x, y: curve.mean_y } : curve;
  let [sum, total] = [0, 0];
  return { x, y: y.map((value) => (value === null ? null : (sum = sum * weight + value) / (total = total * weight + 1))) };
}

function band(line, colour, row) {
  const known = [...line.x.keys()].filter((at) => line.y[at] !== null);
  const edge = (side) => known.map((at) => line.y[at] + side * line.spread[at]);
  const xs = known.map((at) => line.x[at]);
  return { x: [...xs, ...[...xs].reverse()], y: [...edge(1), ...edge(-1).reverse()], fill: "toself", fillcolor: `${colour}30`, mode: "none", hoverinfo: "skip", showlegend: false, legendgroup: row.key };
}

// Many lines share a trace, with a gap between them. One that was cut short is dotted, and ends in a cross.
function lineTraces(lines, style, name, legendgroup) {
  const common = { name, legendgroup, showlegend: false, hovertemplate: "%{text}<br>%{y} at %{x}<extra></extra>" };
  const traces = [...groupBy(lines, (line) => `${line.isStopped} ${line.isRest}`).values()].map((some, at) => {
    const each = (values) => some.flatMap((line) => [...values(line), null]);
    const points = { x: each((line) => line.x), y: each((line) => line.y), text: each((line) => line.x.map(() => plain(line.label))), customdata: each((line) => line.x.map(() => line.key)) };
    const line = { ...style, width: some[0].isRest ? 0.8 : style.width, dash: some[0].isStopped ? "dot" : "solid" };
    return { ...common, ...points, mode: "lines", line, showlegend: Boolean(name) && at === 0 };
  });
  const marked = lines.filter((line) => line.isStopped || line.x.length === 1);
  const last = (line) => line.y.findLastIndex((y) => y !== null);
  const ends = { x: marked.map((line) => line.x[last(line)]), y: marked.map((line) => line.y[last(line)]), text: marked.map((line) => plain(line.label)), customdata: marked.map((line) => line.key) };
  return [...traces, { ...common, ...ends, mode: "markers", marker: { color: name ? style.color : GREY, size: 6, symbol: marked.map((line) => (line.isStopped ? "x" : "circle")) } }];
}
