// The ranking, and the filter that the whole page follows.

const ROWS_AT_ONCE = 100;
const peak = (setting) => Math.max(...setting.runs.map((run) => run.peak ?? 0));
const time = (setting) => setting.runs.reduce((sum, run) => sum + (run.seconds ?? 0), 0);
const warnings = (setting) => [...new Set(setting.runs.flatMap((run) => run.warnings.map((one) => one.kind)))].join(", ");
const paramsOf = (some) => [...new Set(some.flatMap((setting) => Object.keys(setting.params)))];

// Each word must hold: a comparison of a param or a metric, or a part of the label, an id, a status or a warning.
function matches(setting, words) {
  return words.every((word) => {
    const [, name, operator, wanted] = word.match(/^(.+?)(<=|>=|!=|<|>|=)(.+)$/) ?? [];
    if (!name) return [setting.label, ...setting.ids, tally(setting.runs), warnings(setting)].join(" ").toLowerCase().includes(word.toLowerCase());
    return setting.runs.some((run) => {
      const metric = name === data.objective?.metric ? (mean(setting.objective) ?? run.objective) : own(run.metrics, name);
      const value = own(setting.params, name) ?? own(run.params, name) ?? metric;
      const order = isNumber(value) ? value - Number(wanted) : collator.compare(asText(value), wanted);
      return value !== null && { "<": order < 0, "<=": order <= 0, ">": order > 0, ">=": order >= 0, "=": order === 0, "!=": order !== 0 }[operator];
    });
  });
}

function columnsFor(shown) {
  const columns = [
    { name: "#", value: (one) => one.at, text: (one) => one.rank ?? "" },
    { name: "id", value: (one) => one.ids[0], text: (one) => one.ids[0].slice(0, 8) + (one.ids.length > 1 ? ` +${one.ids.length - 1}` : ""), style: "text id" },
    { name: "name", value: (one) => one.name, style: "text" },
    ...paramsOf(shown).map((name) => ({ name, value: (one) => own(one.params, name), style: "param" })),
    { name: "status", value: (one) => (one.runs.length > 1 ? tally(one.runs) : ending(one.runs[0])), style: "text status" },
    { name: objectiveTitle, value: (one) => scoreOf(one), text: (one) => spread(one.objective) || short(scoreOf(one)) },
    ...data.metrics.map((name) => ({ name, value: (one) => mean(own(one.metrics, name)), text: (one) => spread(own(one.metrics, name)), isMetric: true })),
    { name: "time", value: time, text: (one) => duration(time(one)) },
    { name: "peak memory", value: peak, text: (one) => size(peak(one)) },
    { name: "warnings", value: warnings, style: "text warning" },
  ];
  const filled = columns.filter((column) => shown.some((one) => cell(column, one) !== ""));
  const surplus = filled.filter((column) => column.isMetric).slice(3);
  return filled.filter((column) => !surplus.includes(column));
}

const cell = (column, setting) => (column.text ? column.text(setting) : asText(column.value(setting)));

function drawRanking(shown) {
  const columns = columnsFor(shown);
  const body = byId("ranking").tBodies[0];
  let sorted = shown;
  const addRows = () => {
    body.append(...sorted.slice(body.rows.length, body.rows.length + ROWS_AT_ONCE).map((setting) => rowFor(setting, columns, shown)));
    byId("more").hidden = body.rows.length === sorted.length;
    byId("more").textContent = `Show more of the other ${(sorted.length - body.rows.length).toLocaleString()}`;
  };
  const headings = columns.map((column) => element("th", { className: column.style?.split(" ")[0] ?? "" }, column.name));
  headings.forEach((heading, at) => {
    heading.onclick = () => {
      const direction = heading.ariaSort === "ascending" ? -1 : 1;
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = direction > 0 ? "ascending" : "descending";
      const compare = (a, b) => (a === null || b === null ? (a === null) - (b === null) : direction * (isNumber(a) && isNumber(b) ? a - b : collator.compare(asText(a), asText(b))));
      sorted = shown.map((one) => [columns[at].value(one), one]).sort(([a], [b]) => compare(a, b)).map(([, one]) => one);
      body.replaceChildren();
      addRows();
    };
  });
  byId("ranking").tHead.replaceChildren(element("tr", {}, element("th"), ...headings));
  byId("more").onclick = addRows;
  body.replaceChildren();
  addRows();
}

function rowFor(setting, columns, shown) {
  const tick = element("input", { type: "checkbox", checked: setting.ticked, ariaLabel: "Draw" });
  tick.onclick = (click) => {
    click.stopPropagation();
    setting.ticked = tick.checked;
    drawCurves(shown);
  };
  const cells = columns.map((column) => element("td", { className: column.style ?? "" }, cell(column, setting)));
  const className = setting.runs.some((run) => run.error) ? "has-error" : setting.runs.every((run) => run.status === "pruned") ? "pruned" : "";
  return element("tr", { className, onclick: () => showDetails(setting.ids[0]) }, element("td", { className: "text" }, tick), ...cells);
}
