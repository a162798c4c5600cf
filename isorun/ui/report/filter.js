// The filter that the whole page follows. Each term must hold for a row as it is shown, so for its means.

const QUOTED = String.raw`"[^"]*"|'[^']*'|“[^”]*”`;
const TERM = new RegExp(String.raw`(${QUOTED}|[^\s<>=!"'“]+)\s*(<=|>=|!=|==?|<|>)\s*(${QUOTED}|\S+)|${QUOTED}|\S+`, "g");
const STATUSES = ["ok", "pruned", "diverged", "failed", "oom", "timeout", "cancelled", "interrupted", "running", "pending"];
const HOLDS = { "<": (order) => order < 0, "<=": (order) => order <= 0, ">": (order) => order > 0, ">=": (order) => order >= 0 };

const unquoted = (text) => (new RegExp(`^(${QUOTED})$`).test(text) ? text.slice(1, -1) : text);

function textOf(row) {
  const params = [...row.cells].filter(([key]) => key.startsWith("params.")).map(([, cell]) => cell);
  const ofRuns = row.runs.flatMap((run) => [run.id, run.ending, run.error ?? "", ...run.warnings.map((text) => text.split(":")[0])]);
  return (row.text ??= [row.label, ...params, ...ofRuns].join("\n").toLowerCase());
}

// Returns the tests for a row, and a message for each term that cannot be understood.
function parseFilter(text) {
  const rows = data.tables.flatMap((table) => table.rows);
  const columns = data.tables.flatMap((table) => table.columns);
  const [tests, problems] = [[], []];
  const contains = (words) => (row) => textOf(row).includes(words.toLowerCase());
  for (const [whole, name, operator, wanted] of text.matchAll(TERM)) {
    const keys = name ? keysCalled(unquoted(name), columns) : [];
    if (!name && /[<>=]$/.test(whole) && !rows.some(contains(whole))) {
      problems.push(`“${whole}” needs a value.`);
    } else if (!name) {
      tests.push(contains(unquoted(whole)));
    } else if (keys.length > 1) {
      problems.push(`“${name}” is both a param and a metric. Write ${keys.join(" or ")}.`);
    } else if (keys.length) {
      const isKnown = rows.some((row) => isEqual(row, keys[0], valueOf(row, keys[0]), unquoted(wanted)));
      const needsNumber = (operator in HOLDS || !(isKnown || wanted === "null")) && rows.some((row) => isNumber(valueOf(row, keys[0])));
      if (keys[0] === "status" && !isKnown && !STATUSES.includes(unquoted(wanted).split(" ")[0])) problems.push(`“${wanted}” is no status. Try ${STATUSES.join(", ")}.`);
      else if (needsNumber && Number.isNaN(Number(unquoted(wanted)))) problems.push(`“${wanted}” is not a number${/^\d/.test(wanted) ? "; give seconds or bytes with no unit" : ""}.`);
      else tests.push((row) => compare(row, keys[0], operator, unquoted(wanted)));
    } else if (rows.some(contains(whole))) {
      tests.push(contains(whole));
    } else {
      const like = [...new Set(columns.map((column) => column.title))].filter((title) => title.includes(name.slice(0, 3)));
      const why = name === "seed" ? "Rows are means over their seeds; click one to see each" : like.length ? `Did you mean ${like.slice(0, 4).join(", ")}` : "“Columns” lists the names";
      problems.push(`No column is called “${name}”. ${why}${like.length && name !== "seed" ? "?" : "."}`);
    }
  }
  return { tests, problems };
}

// By the same rule as `isorun results --columns`, and then by the title that is shown.
function keysCalled(name, columns) {
  const known = new Set(columns.map((column) => column.key));
  if (known.has(name)) return [name];
  const found = [`params.${name}`, `metrics.${name}`].filter((key) => known.has(key));
  const usual = found.filter((key) => columns.some((column) => column.key === key && column.is_usual));
  return usual.length ? usual : found.length ? found.slice(0, 1) : columns.filter((column) => column.title === name).slice(0, 1).map((column) => column.key);
}

function compare(row, key, operator, wanted) {
  const value = valueOf(row, key);
  if (operator in HOLDS) return value !== null && HOLDS[operator](isNumber(value) ? value - Number(wanted) : collator.compare(asText(value), wanted));
  return isEqual(row, key, value, wanted) === (operator !== "!=");
}

function isEqual(row, key, value, wanted) {
  // A row is ok only if all its seeds are, and has failed if any has.
  if (key === "status" && wanted === "ok") return row.runs.every((run) => run.status === "ok");
  if (key === "status") return row.state === wanted || row.runs.some((run) => run.status === wanted || run.ending === wanted);
  if (key === "id") return row.runs.some((run) => run.id.startsWith(wanted));
  if (key === "warnings") return asText(value).split(", ").includes(wanted);
  if (value === null) return wanted === "null" || wanted === "";
  if (!isNumber(value)) return asText(value) === (typeof value === "boolean" ? wanted.toLowerCase() : wanted);
  return (wanted !== "" && value === Number(wanted)) || row.cells.get(key).split(" ")[0] === wanted;
}
