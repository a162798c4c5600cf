// Starts the page, and draws it anew for each filter.

let shown = [];
let nextDrawing;

function refresh() {
  const name = byId("experiment").selectedIndex > 0 ? byId("experiment").value : null;
  const ofExperiment = settings.filter((setting) => name === null || setting.name === name);
  const words = byId("filter").value.replace(/\s*(<=|>=|!=|<|>|=)\s*/g, "$1").split(/\s+/).filter(Boolean);
  shown = ofExperiment.filter((setting) => matches(setting, words));
  shown.forEach((setting, at) => (setting.ticked = at < 4));
  const [runs, total] = [runsOf(shown), Object.keys(data.runs).length];
  const count = `${runs.length < total ? `${runs.length.toLocaleString()} of ` : ""}${total.toLocaleString()} runs`;
  byId("summary").textContent = `${count}${runs.length ? `: ${tally(runs)}` : ""}. Written ${new Date(data.written * 1000).toLocaleString()}.`;
  drawRanking(shown);
  listRemarks(shown);
  drawInTurn([drawCurves, drawProgress, drawAgainstParams, drawParallel, drawTimeline]);
}

// One at a time, so that the table shows at once and typing is never held up for long.
function drawInTurn([draw, ...rest]) {
  clearTimeout(nextDrawing);
  document.body.ariaBusy = String(Boolean(draw));
  if (!draw) return;
  nextDrawing = setTimeout(() => {
    draw(shown);
    drawInTurn(rest);
  });
}

document.title = byId("title").textContent = data.title;
byId("metric").append(...data.curves.map((name) => element("option", { value: name }, name)));
byId("experiment").append(...["all experiments", ...data.names].map((name) => element("option", { value: name }, name)));
byId("experiment").hidden = data.names.length < 2;
byId("experiment").selectedIndex = data.names.indexOf(data.opens_at) + 1;
byId("experiment").onchange = refresh;
byId("filter").oninput = () => {
  clearTimeout(nextDrawing);
  nextDrawing = setTimeout(refresh, 200);
};
byId("metric").onchange = byId("log").onchange = byId("others").onchange = () => drawCurves(shown);
byId("better").onchange = () => drawAgainstParams(shown);
byId("run").onchange = () => showDetails(byId("run").value);
byId("close").onclick = () => byId("details").close();
refresh();
