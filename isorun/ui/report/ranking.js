// A table for each stage, and the verdicts above them.

const ROWS_AT_ONCE = 100;
const FIRST_TICKED = 4;
const LONGEST_CELL = 48;
const VERDICT_COLOURS = { baseline: COLOURS.running, better: COLOURS.ok, worse: COLOURS.failed, same: GREY, undecided: COLOURS.flawed };

function drawVerdicts() {
  byId("verdict").hidden = !data.verdicts.length;
  while (byId("verdicts").children.length > data.verdicts.length) byId("verdicts").lastChild.remove();
  for (const [at, verdict] of data.verdicts.entries()) {
    const box = byId("verdicts").children[at] ?? byId("verdicts").appendChild(element("div", {}, element("p"), element("div")));
    box.firstChild.replaceChildren(...verdict.sentence.split("`").map((piece, place) => (place % 2 ? element("b", {}, piece) : piece)));
    box.lastChild.hidden = !verdict.rows.length;
    if (verdict.rows.length) drawIntervals(box.lastChild, verdict);
  }
}

function drawIntervals(box, { rows, metric, count }) {
  const labels = tellApart(rows.map((row) => row.label + (row.flaws ? ` (${row.flaws})` : "")), isNarrow() ? 18 : 60);
  const traces = [...groupBy(rows.keys(), (at) => rows[at].verdict)].map(([verdict, places]) => {
    const reach = (end) => places.map((at) => Math.abs((rows[at].interval[end] ?? rows[at].difference) - rows[at].difference));
    const describe = (row) => `${plain(row.label)}<br>${short(row.difference)}${row.interval.length ? ` [${row.interval.map(short).join(", ")}]` : ""}`;
    const error_x = { array: reach(1), arrayminus: reach(0), thickness: 2, width: 4 };
    return { name: verdict, x: places.map((at) => rows[at].difference), y: places, error_x, mode: "markers", marker: { color: VERDICT_COLOURS[verdict], size: 9 }, text: places.map((at) => describe(rows[at])), hoverinfo: "text" };
  });
  const title = `${metric}, less the winner's${isNarrow() ? "" : ", with intervals that hold together at 95%"}${count > rows.length ? ` (the first ${rows.length} of ${count})` : ""}`;
  const yaxis = { tickvals: [...rows.keys()], ticktext: labels.map(plain), range: [rows.length - 0.5, -0.5], automargin: true, zeroline: false };
  plot(box, traces, { height: 90 + 26 * rows.length, xaxis: titled(title, { zerolinecolor: GREY }), yaxis, showlegend: true, legend: { orientation: "h", y: 1, yanchor: "bottom" } });
}

// Each table keeps its section, and so its place and its open menu.
function drawTables(shown) {
  const sections = byId("tables");
  while (sections.children.length > data.tables.length) sections.lastChild.remove();
  for (const [at, table] of data.tables.entries()) {
    if (!sections.children[at]) sections.append(byId("table").content.cloneNode(true));
    drawTable(sections.children[at], table, shown.filter((row) => row.table === table));
  }
}

function drawTable(section, table, rows) {
  const part = (selector) => section.querySelector(selector);
  const again = () => drawTable(section, table, rows);
  const focused = section.contains(document.activeElement) ? document.activeElement.dataset.focus : null;
  const isShown = (column) => choices.columns.get(column.key) ?? column.is_usual;
  const columns = table.columns.filter(isShown);
  const count = choices.rowCounts.get(table.title) ?? ROWS_AT_ONCE;
  const visible = sorted(rows, choices.sorts.get(table.title)).slice(0, count);
  const cells = columns.map((column) => tellApart(visible.map((row) => row.cells.get(column.key)), LONGEST_CELL));
  const styles = columns.map((column) => (table.rows.some((row) => typeof valueOf(row, column.key) === "string" && column.key !== "objective") ? "text" : ""));

  part(".title").textContent = table.title || "Ranking";
  part(".tally").textContent = rows.length ? tally(runsOf(rows)) : "no row matches";
  part(".tally").classList.toggle("bad", runsOf(rows).some((run) => run.error));
  part(".choices").replaceChildren(
    ...table.columns.map((column) => {
      const box = focusable(element("input", { type: "checkbox", checked: isShown(column) }), `column ${column.key}`);
      box.onchange = () => choices.columns.set(column.key, box.checked) && refresh();
      return element("label", {}, box, ` ${column.key.includes(".") ? column.key : column.title}`);
    }),
  );
  const headings = columns.map((column, at) => heading(column, columns, styles[at], table, again));
  part("thead").replaceChildren(element("tr", {}, element("th", { ariaLabel: "Draw" }), ...headings));
  part("tbody").replaceChildren(...visible.map((row, place) => rowFor(row, columns, styles, cells.map((texts) => texts[place]))));
  part(".more").hidden = visible.length === rows.length;
  part(".more").textContent = `Show more of the other ${(rows.length - visible.length).toLocaleString()}`;
  part(".more").onclick = () => choices.rowCounts.set(table.title, count + ROWS_AT_ONCE) && again();
  if (focused) [...section.querySelectorAll("[data-focus]")].find((control) => control.dataset.focus === focused)?.focus({ preventScroll: true });
}

// So that it gets the focus back after it has been made anew.
function focusable(control, name) {
  control.dataset.focus = name;
  return control;
}

function heading(column, columns, className, table, again) {
  const sort = choices.sorts.get(table.title);
  const direction = sort?.key === column.key ? sort.direction : 0;
  const hasNamesake = columns.some((other) => other !== column && other.title === column.title);
  const onclick = () => choices.sorts.set(table.title, { key: column.key, direction: direction > 0 ? -1 : 1 }) && again();
  const button = focusable(element("button", { onclick }, hasNamesake ? column.key : column.title), `sort ${column.key}`);
  return element("th", { className, ariaSort: direction ? (direction > 0 ? "ascending" : "descending") : null }, button);
}

// Rows without a value come last either way.
function sorted(rows, sort) {
  if (!sort) return rows;
  const lacks = (value) => value === null || value === "NaN";
  return [...rows].sort((first, second) => {
    const [a, b] = [valueOf(first, sort.key), valueOf(second, sort.key)];
    if (lacks(a) || lacks(b)) return lacks(a) - lacks(b);
    return sort.direction * (isNumber(a) && isNumber(b) ? a - b : collator.compare(asText(a), asText(b)));
  });
}

function rowFor(row, columns, styles, texts) {
  const tick = focusable(element("input", { type: "checkbox", checked: choices.ticks.has(row.key), ariaLabel: `Draw ${row.label}` }), `tick ${row.key}`);
  tick.style.accentColor = choices.ticks.get(row.key) ?? "";
  tick.onclick = (click) => {
    click.stopPropagation();
    choices.untouched = false;
    setTick(row, tick.checked);
    tick.style.accentColor = choices.ticks.get(row.key) ?? "";
    drawCurves(plotted());
  };
  const open = focusable(element("button", { ariaLabel: `Details of ${row.label}`, className: "open" }, "›"), `open ${row.key}`);
  const cells = columns.map((column, at) => {
    const whole = row.cells.get(column.key);
    return element("td", { className: `${styles[at]} ${column.key.split(".")[0]}`, title: whole === texts[at] ? "" : whole }, texts[at]);
  });
  const className = row.runs.some((run) => run.error) ? "has-error" : row.state;
  return element("tr", { className, onclick: () => showDetails(row.key) }, element("td", { className: "text controls" }, tick, open), ...cells);
}

// A row keeps its colour for as long as it is ticked.
function setTick(row, isTicked) {
  const taken = [...choices.ticks.values()];
  if (!isTicked) choices.ticks.delete(row.key);
  else if (!choices.ticks.has(row.key)) choices.ticks.set(row.key, PALETTE.find((colour) => !taken.includes(colour)) ?? PALETTE[taken.length % PALETTE.length]);
}

// Until the reader ticks any, the best and the running rows of the plotted stage are.
function tickTheBest(rows) {
  const started = rows.filter((row) => row.runs.some((run) => run.attempts.length));
  const running = started.filter((row) => row.runs.some((run) => run.status === "running"));
  const wanted = [...started.slice(0, FIRST_TICKED), ...running.slice(0, FIRST_TICKED)];
  for (const key of choices.ticks.keys()) if (!wanted.some((row) => row.key === key)) choices.ticks.delete(key);
  for (const row of wanted) setTick(row, true);
}
