// One run in full, and the list of failures and warnings.

const MOST_REMARKS = 50;

function showDetails(key) {
  const run = data.runs[(choices.run = key)];
  const row = data.tables.flatMap((table) => table.rows).find(({ runs }) => runs.includes(run));
  if (!row) return byId("details").close();
  byId("details-title").textContent = `${run.id} ${run.label}: ${run.ending}`;
  offer(byId("run"), row.runs.map((seed) => [seed.key, `${seed.label}: ${seed.ending}`]), key);
  byId("run").value = key;
  byId("run").hidden = row.runs.length < 2;
  const list = (title, lines, className = "") => (lines.length ? [element("div", {}, element("h3", {}, title), ...lines.map((line) => element("p", { className }, line)))] : []);
  const pairs = (values) => Object.entries(values).map(([name, value]) => `${name}: ${asText(value)}`);
  const place = (attempt) => `${attempt.node}${attempt.gpus.length ? ` GPU ${attempt.gpus}` : ""}`;
  const leftOut = run.metrics_left_out ? [`And ${run.metrics_left_out} more, which \`isorun results\` has.`] : [];
  byId("facts").replaceChildren(
    ...list("Params", pairs(run.params)),
    ...list(row.table.objective?.at === "best" && run.objective !== null ? "Metrics, at its best point" : "Metrics", [...pairs(run.metrics), ...leftOut]),
    ...list("Attempts", run.attempts.map((attempt, at) => `${at + 1}. ${attempt.ending} on ${place(attempt)}: ${attempt.reason}${attempt.error ? `. ${attempt.error}` : ""}`)),
    ...list("Stopped early", run.why_stopped ? [run.why_stopped] : []),
    ...list("Parent", run.parent ? [run.parent] : []),
    ...list("Warnings", run.warnings, "warning"),
    ...list("Folder", [run.dir]),
    ...list("Log", run.log ? [run.log] : []),
    ...(run.tail ? [element("pre", { tabIndex: 0 }, run.tail)] : []),
  );
  if (!byId("details").open) byId("details").showModal();
  drawMemory(run);
}

// Each failure and warning is given once, with its runs.
function listRemarks(rows) {
  const runs = runsOf(rows);
  const failures = groupBy(runs.filter((run) => run.error), (run) => run.error);
  const warnings = groupBy(runs.flatMap((run) => run.warnings.map((text) => ({ text, run }))), ({ text }) => text);
  const whose = (some) => (some.length > 3 ? `${some.length} runs` : some.map(({ run }) => run.id.slice(0, 8)).join(", "));
  const opened = new Set([...byId("remarks").querySelectorAll("details[open]")].map((details) => details.dataset.error));
  const failure = ([error, [first, ...others]]) => {
    const who = `${first.id.slice(0, 8)} ${first.label}${others.length ? `, and ${others.length} more` : ""}: `;
    const title = element("summary", {}, element("b", {}, who), element("span", { className: "bad" }, error));
    const details = element("details", { open: opened.has(error) }, title, element("pre", { tabIndex: 0 }, first.tail), first.log);
    details.dataset.error = error;
    return details;
  };
  const texts = [...data.doubts, ...[...warnings].map(([text, some]) => `${text} (${whose(some)})`)];
  const more = Math.max(0, failures.size - MOST_REMARKS) + Math.max(0, texts.length - MOST_REMARKS);
  const remarks = [
    ...[...failures].slice(0, MOST_REMARKS).map(failure),
    ...texts.slice(0, MOST_REMARKS).map((text) => element("p", { className: "warning" }, text)),
    ...(more ? [element("p", {}, `And ${more} more; the filter narrows them.`)] : []),
  ];
  byId("failures").hidden = !remarks.length;
  if (remarks.map((remark) => remark.textContent).join("") !== byId("remarks").textContent) byId("remarks").replaceChildren(...remarks);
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
      traces.push({ x: [offset, end], y: [attempt.limit / GIB, attempt.limit / GIB], mode: "lines", line: { color: GREY, dash: "dash", width: 1 }, name });
    }
    const mark = { mode: "markers+text", cliponaxis: false, hoverinfo: "skip" };
    if (attempt.status === "oom") {
      traces.push({ ...mark, x: [end], y: [(attempt.limit ?? attempt.peak ?? 0) / GIB], text: ["OOM"], textposition: "top center", marker: { symbol: "x", size: 11, color: COLOURS.failed } });
    } else if (attempt.status === "ok" && run.attempts[at - 1]?.status === "oom") {
      traces.push({ ...mark, x: [(offset + end) / 2], y: [(attempt.peak ?? 0) / GIB], text: ["recovered"], textposition: "top center", marker: { size: 8, color: colour } });
    }
    offset = end;
  }
  plot("memory", traces, { showlegend: false, xaxis: titled("seconds"), yaxis: titled("GiB", { rangemode: "tozero" }), uirevision: run.key });
}
