// Starts the page, and draws it anew for each filter and each update.

const UPDATE_MILLISECONDS = 2000;
const ALL_SWEEPS = "all";

let shown = [];
let nextDrawing;
let nextFiltering;

// Stages are not ranked against each other, so the plots show one. Sweeps that have the same objective can share them.
function offerStages() {
  const options = data.tables.map((table, at) => [String(at), table.title]);
  const first = data.tables.findIndex((table) => table.rows.some((row) => row.score !== null));
  const objectives = new Set(data.tables.map((table) => JSON.stringify(table.objective)));
  const canShare = new Set(data.tables.map((table) => table.source)).size > 1 && objectives.size === 1;
  offer(byId("stage"), canShare ? [[ALL_SWEEPS, "all sweeps"], ...options] : options, canShare ? ALL_SWEEPS : String(first));
  byId("stage").parentElement.hidden = options.length < 2;
}

function ofStage(rows) {
  if (byId("stage").value !== ALL_SWEEPS) return rows.filter((row) => row.table === data.tables[byId("stage").value]);
  const isBehind = (row) => Number(row.state !== "ok") + Number(row.score === null);
  return [...rows].sort((a, b) => isBehind(a) - isBehind(b) || a.table.sign * (a.score - b.score));
}

const plotted = () => ofStage(shown);

function refresh() {
  const { tests, problems } = parseFilter(byId("filter").value);
  shown = data.tables.flatMap((table) => table.rows).filter((row) => !problems.length && tests.every((test) => test(row)));
  byId("problems").textContent = problems.join(" ");
  const runs = Object.values(data.runs);
  const filtered = runsOf(shown).length < runs.length ? ` The filter leaves ${runsOf(shown).length.toLocaleString()}.` : "";
  const when = `${data.updates_from ? "Live, as of" : "Written"} ${new Date(data.written * 1000).toLocaleString()}`;
  byId("summary").textContent = `${runs.length.toLocaleString()} runs: ${tally(runs)}.${filtered} ${when}.`;
  drawTables(shown);
  listRemarks(shown);
  const rows = plotted();
  const drawings = [drawCurves, drawProgress, drawAgainstParams, drawParallel, drawTradeOff].map((draw) => () => draw(rows));
  drawInTurn([drawVerdicts, ...drawings, () => drawTimeline(shown)]);
}

// One at a time, so that the tables show at once and typing is never held up for long.
function drawInTurn([draw, ...rest]) {
  clearTimeout(nextDrawing);
  document.body.ariaBusy = String(Boolean(draw));
  if (!draw) return;
  nextDrawing = setTimeout(() => {
    draw();
    drawInTurn(rest);
  });
}

function start() {
  document.title = byId("title").textContent = data.title;
  offerStages();
  if (choices.untouched) tickTheBest(ofStage(data.tables.flatMap((table) => table.rows)));
  refresh();
}

// The file that `isorun report --follow` keeps beside the page calls this.
function takeUpdate(sent) {
  if (sent.written === data.written) return;
  load(sent);
  start();
  if (byId("details").open) showDetails(choices.run);
}

function askForUpdate() {
  if (!data.updates_from) return;
  const script = element("script", { src: `${data.updates_from}?${Date.now()}` });
  script.onload = script.onerror = () => {
    script.remove();
    setTimeout(askForUpdate, UPDATE_MILLISECONDS);
  };
  document.head.append(script);
}

function onChange(ids, act) {
  for (const id of ids) {
    byId(id).addEventListener("input", () => {
      byId(id).dataset.chosen = "true";
      act(id);
    });
  }
}

onChange(["stage"], start);
onChange(["filter"], () => {
  document.body.ariaBusy = "true";
  clearTimeout(nextFiltering);
  nextFiltering = setTimeout(refresh, 200);
});
onChange(["metric", "log", "others", "smoothing"], () => drawCurves(plotted()));
onChange(["better"], () => drawAgainstParams(plotted()));
onChange(["x-metric", "y-metric", "x-goal", "y-goal"], (id) => {
  if (id.endsWith("metric")) delete byId(`${id[0]}-goal`).dataset.chosen;
  drawTradeOff(plotted());
});
onChange(["run"], () => showDetails(byId("run").value));
byId("close").onclick = () => byId("details").close();
matchMedia("(prefers-color-scheme: dark)").onchange = refresh;
let drawnWidth = innerWidth;
onresize = () => {
  if (Math.abs(innerWidth - drawnWidth) < 80) return;
  drawnWidth = innerWidth;
  refresh();
};
onkeydown = (press) => {
  if (press.key !== "/" || press.target === byId("filter")) return;
  press.preventDefault();
  byId("filter").focus();
};

load(JSON.parse(byId("data").textContent));
start();
askForUpdate();
