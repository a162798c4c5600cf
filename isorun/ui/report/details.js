// One run in full, and the list of failures and warnings.

const MOST_FAILURES = 50;

function showDetails(id) {
  const run = data.runs[id];
  const seeds = settings.find((setting) => setting.ids.includes(id)).runs;
  byId("details-title").textContent = `${run.id} ${run.label}: ${ending(run)}`;
  byId("run").replaceChildren(...seeds.map((one) => element("option", { value: one.id, selected: one === run }, one.label)));
  byId("run").hidden = seeds.length < 2;
  const list = (title, lines, className = "") => (lines.length ? [element("div", {}, element("h3", {}, title), ...lines.map((line) => element("p", { className }, line)))] : []);
  const pairs = (values, show) => Object.entries(values).map(([name, value]) => `${name}: ${show(value)}`);
  byId("facts").replaceChildren(
    ...list("Params", pairs(run.params, asText)),
    ...list(data.objective?.at === "best" ? "Metrics, at its best point" : "Metrics", pairs(run.metrics, short)),
    ...list("Attempts", run.attempts.map((attempt, at) => `${at + 1}. ${ending(attempt)}: ${attempt.reason}${attempt.error ? `. ${attempt.error}` : ""}`)),
    ...list("Stopped early", run.why_stopped ? [run.why_stopped] : []),
    ...list("Parent", run.parent ? [`${run.parent} ${data.runs[run.parent]?.label ?? ""}`] : []),
    ...list("Warnings", run.warnings.map((warning) => warning.text), "warning"),
    ...list("Log", run.log ? [run.log] : []),
    ...(run.tail ? [element("pre", {}, run.tail)] : []),
  );
  if (!byId("details").open) byId("details").showModal();
  drawMemory(run);
}

function listRemarks(shown) {
  const failed = runsOf(shown).filter((run) => run.error);
  const warned = groupBy(runsOf(shown).flatMap((run) => run.warnings.map((one) => [`${one.kind}: ${one.text}`, run.id.slice(0, 8)])), ([text]) => text);
  const whose = (some) => (some.length > 3 ? `${some.length} runs` : some.map(([, id]) => id).join(", "));
  const failure = (run) => {
    const title = element("summary", {}, element("b", {}, `${run.id.slice(0, 8)} ${run.label}: `), element("span", { className: "bad" }, run.error));
    return element("details", { open: failed.length <= 3 }, title, element("pre", {}, run.tail), run.log);
  };
  byId("failures").hidden = !failed.length && !warned.size;
  byId("remarks").replaceChildren(
    ...[...warned].slice(0, MOST_FAILURES).map(([text, some]) => element("p", { className: "warning" }, `${text} (${whose(some)})`)),
    ...failed.slice(0, MOST_FAILURES).map(failure),
    ...(failed.length > MOST_FAILURES ? [element("p", {}, `And ${failed.length - MOST_FAILURES} more; the filter narrows them.`)] : []),
  );
}

function drawMemory(run) {
  const traces = [];
  let offset = 0;
  for (const [at, attempt] of run.attempts.entries()) {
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
}
