// Trade-offs between two metrics, the best run over time, and what each GPU did.

function drawTradeOff(rows) {
  const ended = rows.filter((row) => row.runs.some((run) => ["ok", "pruned"].includes(run.status)));
  const isMeasured = (column) => !/^(rank|params\.|objective_when_chosen)/.test(column.key) && column.key !== `metrics.${rows[0].table.objective?.metric}`;
  const columns = columnsOf(ended).filter((column) => isMeasured(column) && ended.filter((row) => isNumber(valueOf(row, column.key))).length > 1);
  if (columns.length < 2) return hide("trade-off");
  const options = columns.map((column) => [column.key, column.title]);
  offer(byId("y-metric"), options, "objective");
  offer(byId("x-metric"), options, columns.find((column) => column.is_usual && column.key !== byId("y-metric").value)?.key);
  const [x, y] = ["x", "y"].map((axis) => {
    const column = columns.find(({ key }) => key === byId(`${axis}-metric`).value);
    offer(byId(`${axis}-goal`), [["min", "lower"], ["max", "higher"]], column.goal);
    return { ...column, sign: byId(`${axis}-goal`).value === "max" ? -1 : 1 };
  });
  const points = ended.map((row) => ({ ...row, x: valueOf(row, x.key), y: valueOf(row, y.key) })).filter((point) => isNumber(point.x) && isNumber(point.y));
  // No finished row beats one of these in both.
  const front = [];
  for (const point of points.filter(({ state }) => state === "ok").sort((a, b) => x.sign * (a.x - b.x) || y.sign * (a.y - b.y))) {
    const last = front.at(-1);
    if (!last || y.sign * point.y < y.sign * last.y || (point.x === last.x && point.y === last.y)) front.push(point);
  }
  const line = { color: PALETTE[0], shape: "hv", width: 1 };
  const ring = { size: 14, symbol: "circle-open", color: PALETTE[0] };
  const frontTrace = { name: "best trade-offs", x: front.map((point) => point.x), y: front.map((point) => point.y), mode: "lines+markers", line, marker: ring, hoverinfo: "skip" };
  const dots = marks([...new Set([...front, ...sample(points, MOST_MARKS)])], { hovertemplate: "%{text}<br>%{x}, %{y}<extra></extra>" });
  const named = (column) => titled({ seconds: "seconds", peak_gpu_bytes: "GPU peak, in bytes", peak_host_bytes: "RAM peak, in bytes" }[column.key] ?? column.title);
  plot("trade-off", [...dots, frontTrace], { xaxis: named(x), yaxis: named(y), legend: LEGEND_BELOW, uirevision: `${byId("stage").value} ${x.key} ${y.key}` });
}

function drawProgress(rows) {
  const runs = runsOf(rows).filter((run) => run.attempts.at(-1)?.ended).sort((a, b) => a.attempts.at(-1).ended - b.attempts.at(-1).ended);
  const hasGpus = runs.some((run) => run.attempts[0].gpus.length);
  const cost = (run) => run.attempts.reduce((sum, attempt) => sum + ((attempt.ended ?? attempt.started) - attempt.started) * (hasGpus ? attempt.gpus.length : 1), 0);
  const total = runs.reduce((sum, run) => sum + cost(run), 0);
  const [unit, seconds] = total >= 3600 ? ["hours", 3600] : total >= 300 ? ["minutes", 60] : ["seconds", 1];
  const [points, steps, sign] = [[], [], rows[0]?.table.sign];
  let spent = 0;
  for (const run of runs) {
    spent += cost(run) / seconds;
    if (!isNumber(run.objective) || !["ok", "pruned"].includes(run.status)) continue;
    const misses = run.warnings.some((text) => text.startsWith("requirement_missed"));
    const state = run.has_diverged ? "diverged" : run.status === "ok" && misses ? "flawed" : run.status;
    points.push({ x: spent, y: run.objective, state, key: run.key, label: run.label });
    if (state === "ok" && !(sign * steps.at(-1)?.y <= sign * run.objective)) steps.push(points.at(-1));
  }
  if (points.length < 2) return hide("progress");
  const best = [...steps, ...steps.slice(-1).map((last) => ({ ...last, x: spent }))];
  const line = { x: best.map((point) => point.x), y: best.map((point) => point.y), mode: "lines", line: { shape: "hv", color: PALETTE[0] }, name: "best finished run", hoverinfo: "skip" };
  const dots = marks([...new Set([...steps, ...sample(points, MOST_MARKS)])]);
  plot("progress", [...dots, line], { xaxis: titled(hasGpus ? `GPU ${unit}` : `${unit} of training`), yaxis: titled(objectiveTitle(rows)), legend: LEGEND_BELOW });
}

function drawTimeline(rows) {
  const all = runsOf(rows).flatMap((run) => run.attempts.map((attempt) => ({ ...attempt, key: run.key, label: run.label })));
  const attempts = all.sort((a, b) => a.started - b.started).slice(-MOST_MARKS);
  if (!attempts.length) return hide("timeline");
  byId("timeline-note").textContent = attempts.length < all.length ? `The last ${MOST_MARKS} attempts.` : "";
  const hasSeveralNodes = new Set(attempts.map((attempt) => attempt.node)).size > 1;
  const laneEnds = new Map(); // runs that share a GPU get a lane each
  const bars = attempts.flatMap((attempt) => {
    const ended = attempt.ended ?? (attempt.status === "running" ? data.written : attempt.started);
    return (attempt.gpus.length ? attempt.gpus.map((index) => `GPU ${index}`) : ["CPU"]).map((place) => {
      const laneName = (number) => plain(`${hasSeveralNodes ? `${attempt.node} ` : ""}${place}${number > 1 ? ` (${number})` : ""}`);
      let number = 1;
      while (laneEnds.get(laneName(number)) > attempt.started) number += 1;
      laneEnds.set(laneName(number), ended);
      return { ...attempt, lane: laneName(number), length: (ended - attempt.started) * 1000 };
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
    customdata: some.map((bar) => bar.key),
    hovertext: some.map((bar) => `${plain(bar.label)}<br>${bar.ending}`),
    hoverinfo: "text",
    marker: { color: COLOURS[status] ?? GREY, line: { color: colourOf("--card"), width: attempts.length < 300 ? 1 : 0 } },
  }));
  const lanes = [...laneEnds.keys()].sort(collator.compare).reverse();
  const legend = { orientation: "h", y: 1, yanchor: "bottom" };
  plot("timeline", traces, { barmode: "overlay", height: 100 + 30 * lanes.length, xaxis: { type: "date" }, yaxis: { categoryarray: lanes, automargin: true }, showlegend: true, legend });
}
