// The objective against the params, with those that mattered most first.

const MOST_MARKS = 1500;
const MOST_LINES = 300;
const PANEL_WIDTH = 280;
const PANEL_HEIGHT = 230;
const ABSENT = -0.22; // where on its axis a param lies that a row lacks

const scored = (rows) => rows.filter((row) => row.score !== null);

function axesOf(rows) {
  // Importance is worked out for each table, and says nothing of several together.
  const isOneTable = rows.every((row) => row.table === rows[0].table);
  const columns = columnsOf(rows).filter((column) => column.is_axis).map((column) => (isOneTable ? column : { ...column, importance: null }));
  columns.sort((a, b) => (b.importance ?? -1) - (a.importance ?? -1));
  return columns.map((column) => axisFor(column, rows.map((row) => valueOf(row, column.key)))).filter((axis) => axis.ticks.length > 1);
}

// Gives each value a place from 0 to 1. A tick is a place and its text.
function axisFor(column, values) {
  const distinct = [...new Map(values.filter((value) => value !== null).map((value) => [asText(value), value])).values()];
  const { place, ticks } = distinct.every(isNumber) ? numberScale(distinct) : textScale(distinct);
  const absent = values.includes(null) ? [[ABSENT, "none"]] : [];
  return { ...column, place: (value) => (value === null ? ABSENT : place(value)), ticks: [...absent, ...ticks], low: absent.length ? ABSENT : 0 };
}

function textScale(distinct) {
  const texts = distinct.map(asText).sort(collator.compare);
  const places = new Map(texts.map((text, at) => [text, at / Math.max(1, texts.length - 1)]));
  const shown = sample(texts, 12);
  return { place: (value) => places.get(asText(value)), ticks: tellApart(shown, 16).map((text, at) => [places.get(shown[at]), plain(text)]) };
}

function numberScale(distinct) {
  distinct.sort((a, b) => a - b);
  const [low, high] = [distinct[0], distinct.at(-1)];
  const isLog = low > 0 && high / low >= 8 && distinct[distinct.length >> 1] < low + (high - low) / 2.2;
  const scale = isLog ? Math.log : (value) => value;
  const place = (value) => (scale(value) - scale(low)) / (scale(high) - scale(low) || 1);
  const even = [0, 1, 2, 3, 4].map((at) => (isLog ? low * (high / low) ** (at / 4) : low + ((high - low) * at) / 4));
  const digits = isLog ? 1 : Math.min(12, 2 + Math.max(0, Math.ceil(Math.log10(Math.max(Math.abs(low), Math.abs(high)) / (high - low))) - 1));
  const [first, last] = isLog ? [Math.ceil(Math.log10(low) - 0.3), Math.floor(Math.log10(high) + 0.3)] : [0, 0];
  const powers = sample(Array.from({ length: last - first + 1 }, (_, at) => Number(`1e${first + at}`)), 6);
  const values = distinct.length <= 5 ? distinct : powers.length > 2 ? powers : even.map((value) => Number(value.toPrecision(digits)));
  const texts = new Set(values.map(short)).size === values.length ? values.map(short) : values.map(String);
  return { place, ticks: values.map((value, at) => [place(value), texts[at]]).filter(([at]) => Math.abs(at - 0.5) < 0.58) };
}

function drawAgainstParams(rows) {
  const all = scored(rows);
  const axes = axesOf(all);
  if (!axes.length) return hide("against");
  const byScore = [...all].sort((a, b) => a.table.sign * (a.score - b.score));
  const kept = byId("better").checked ? byScore.slice(0, Math.ceil(all.length / 2)) : all;
  const some = sample(kept, Math.max(100, Math.floor(MOST_MARKS / axes.length)));
  byId("against-note").textContent = some.length < kept.length ? `The best and a sample: ${some.length} of ${kept.length.toLocaleString()}.` : "";
  byId("against").closest("section").hidden = false;
  const width = byId("against").clientWidth;
  const across = Math.max(1, Math.min(axes.length, Math.floor(width / PANEL_WIDTH)));
  const down = Math.ceil(axes.length / across);
  const layout = { height: PANEL_HEIGHT * down + 40, margin: { l: 55, r: 12, t: 30, b: 0 }, showlegend: true, legend: { orientation: "h", y: 1, yanchor: "bottom", tracegroupgap: 0 } };
  const traces = axes.flatMap((axis, at) => {
    const [number, column, line] = [at ? at + 1 : "", at % across, Math.floor(at / across)];
    const share = Math.round(100 * axis.importance);
    const title = !isNumber(axis.importance) ? axis.title : `${axis.title}: ${share ? `${share}%` : "within chance"}`;
    const ticks = { tickvals: axis.ticks.map(([place]) => place), ticktext: axis.ticks.map(([, text]) => text), tickfont: { size: 11 } };
    const domain = [column / across + (column ? 45 / width : 0), (column + 1) / across];
    layout[`xaxis${number}`] = titled(title, { ...ticks, range: [axis.low - 0.1, 1.1], zeroline: false, domain, anchor: `y${number}` });
    layout[`yaxis${number}`] = titled(column ? "" : objectiveTitle(rows), { zeroline: false, domain: [1 - (line + 0.68) / down, 1 - line / down], anchor: `x${number}` });
    const points = some.map((row) => ({ ...row, x: axis.place(valueOf(row, axis.key)), y: row.score }));
    return marks(points, { xaxis: `x${number}`, yaxis: `y${number}`, showlegend: !at });
  });
  plot("against", traces, layout);
}

// Drawn as plain lines, since Plotly's own kind needs WebGL, which a remote desktop often lacks.
function drawParallel(rows) {
  const all = scored(rows);
  const params = axesOf(all);
  if (params.length < 2) return hide("parallel");
  const some = sample(all, MOST_LINES);
  const axes = [...params, axisFor({ key: "objective", title: objectiveTitle(rows) }, some.map((row) => row.score))];
  const opacities = ["ff", "b0", "70", "40", "28"];
  const shadeOf = ([at, row]) => (row.state === "diverged" ? opacities.length : Math.floor(Math.sqrt(at / some.length) * opacities.length));
  const traces = [...groupBy(some.entries(), shadeOf)].sort(([a], [b]) => b - a).map(([shade, entries]) => {
    const each = (value) => entries.flatMap(([, row]) => [...axes.map((axis, x) => value(row, axis, x)), null]);
    const points = { x: each((row, axis, x) => x), y: each((row, axis) => axis.place(valueOf(row, axis.key))), text: each((row) => plain(row.label)), customdata: each((row) => row.key) };
    return { ...points, hoverinfo: "text", mode: "lines", line: { color: opacities[shade] ? PALETTE[0] + opacities[shade] : COLOURS.diverged, width: shade ? 1.2 : 2.4 } };
  });
  const annotations = axes.flatMap((axis, x) => axis.ticks.map(([y, text]) => ({ x, y, text, showarrow: false, xanchor: "left", bgcolor: colourOf("--card"), opacity: 0.85, font: { size: 11 } })));
  const xaxis = { tickvals: [...axes.keys()], ticktext: axes.map((axis) => plain(axis.title)), gridcolor: GREY, zeroline: false, range: [-0.4, axes.length - 0.4] };
  byId("parallel").style.minWidth = `${110 * axes.length}px`;
  plot("parallel", traces, { xaxis, yaxis: { visible: false, range: [Math.min(...axes.map((axis) => axis.low)) - 0.08, 1.08] }, annotations, showlegend: false, margin: { l: 5, r: 5, t: 10, b: 40 } });
}
