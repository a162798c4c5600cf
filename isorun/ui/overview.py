"""The table that a sweep ends with: a row for each setting where there are seeds, and otherwise for each run."""

from collections.abc import Sequence

from isorun.model.metrics import COUNTERS
from isorun.model.params import label, without_seed
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.store.seeds import SeedGroup, by_seed
from isorun.ui.columns import MAX_METRICS, Column, Table, known_columns, telling_metrics


def overview_rows(records: Sequence[Record], results: Results, *, each_run: bool) -> tuple[list[SeedGroup], bool]:
    """Returns the table's rows, and whether each row is a setting with its seeds rather than one run.

    Rows of single runs keep the order of `records`.
    """
    if not each_run and any(map(results.has_seed, records)):
        groups = by_seed(records, results)
        if any(len(group.all_seeds) > 1 for group in groups):
            return groups, True
    ranks = results.ranks(records)
    return [SeedGroup([record], rank=ranks[record.id]) for record in records], False


def overview(rows: list[SeedGroup], results: Results, also: str = "", *, is_grouped: bool) -> Table:
    """Builds the default results table, without empty columns. `also` names a metric that must have a column."""
    records = [record for row in rows for record in row.records]
    known = known_columns(records, results)
    metrics = [name for name in telling_metrics(records, results) if not (is_grouped and name in COUNTERS)]
    if f"metrics.{also}" in known and not (results.objective and results.objective.metric == also):
        metrics = list(dict.fromkeys([also, *metrics]))
    rank = known["id"]._replace(key="rank", title="#", of_row=lambda row: row.rank)
    name = known["id"]._replace(key="label", title="run", of_row=lambda row: group_label(row, results))
    columns: list[Column]
    if is_grouped:
        seeds = known["id"]._replace(key="seeds", title="seeds", of_row=_count_seeds)
        columns = [rank, name._replace(title="setting"), seeds]
        if any(record.status != "ok" or record.stopped for record in records):
            columns.append(known["status"])
    else:
        columns = [rank, known["id"]._replace(value=lambda record: record.id[:8]), name, known["status"]]
    keys = ["objective", "objective_when_chosen", *(f"metrics.{name}" for name in metrics[:MAX_METRICS]), "seconds"]
    keys += ["warnings"] if is_grouped else ["peak_gpu_bytes", "peak_host_bytes", "warnings"]
    table = Table([*columns, *(known[key] for key in keys)], rows, is_grouped, shows_pruned=True)
    filled = (column for column in table.columns if any(table.value(column, row) not in (None, "") for row in rows))
    return table._replace(columns=list(filled))


def run_label(record: Record, results: Results) -> str:
    """Returns a run's label, with the params that it really got where isorun changed them."""
    changed = {name: value for name, value in record.used.items() if value != record.params.get(name)}
    asked = label(record.name, results.shown_params(record.id))
    return f"{asked} ({label('used', changed)})" if changed else asked


def group_label(group: SeedGroup, results: Results) -> str:
    """Returns a table row's label: the run's label if the row has one run, or else the setting's label."""
    first = group.records[0]
    if len(group.records) == 1:
        return run_label(first, results)
    return setting_label(first, results)


def setting_label(record: Record, results: Results) -> str:
    return label(record.name, without_seed(results.shown_params(record.id)))


def _count_seeds(row: SeedGroup) -> str:
    """Returns how many of a setting's seeds have finished, such as `5` or `3/5`."""
    finished = len(row.finished)
    planned = len(row.all_seeds)
    return str(finished) if finished == planned else f"{finished}/{planned}"
