"""The live view: each GPU's memory, each running training, and overall progress."""

import math
import time
from collections import Counter

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from isorun.model.messages import RAY
from isorun.model.notices import Level
from isorun.model.units import show_count, show_duration, show_size
from isorun.policy.placement.fitting import GpuSlot
from isorun.scheduler.snapshot import NodeRow, RunningRow, StatusSnapshot
from isorun.ui.terminal.wording import describe_place
from isorun.ui.text import printable, short

_STYLES = {"good": "green", "warning": "yellow", "bad": "red", "alert": "bold red"}
_BARS = "▁▂▃▄▅▆▇█"
_BAR_WIDTH = 24
_MAX_NODES = _MAX_RUNS = 8  # all of a cluster's nodes and runs would not fit on a screen


class LiveView:
    """The view of a running sweep that is redrawn in place in a terminal."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def open(self) -> None:
        self._live.start()

    def say(self, at: time.struct_time, text: str, level: Level) -> None:
        """Prints a message above the live view, unless it is routine."""
        if level != "routine":  # the live view already shows routine events
            self._console.print(message(at, text, level))

    def show(self, snapshot: StatusSnapshot) -> None:
        self._live.update(render(snapshot), refresh=True)

    def close(self) -> None:
        self._live.stop()


def message(at: time.struct_time, text: str, level: Level) -> Text:
    """Returns a line for the terminal, with its time in front and the colour of its level."""
    return Text.assemble((time.strftime("%H:%M:%S ", at), "dim"), (printable(text), _STYLES.get(level, "")))


def render(snapshot: StatusSnapshot) -> RenderableType:
    """Returns the live view of a sweep: its progress, its GPUs or nodes, and the running runs."""
    bars = _empty_grid()
    running = snapshot.running
    jobs_on = Counter(node.name for node in snapshot.nodes)
    _add_progress(bars, snapshot)
    for node in snapshot.nodes[:_MAX_NODES]:
        if node.name:
            is_told_by_job = jobs_on[node.name] > 1 and node.job != RAY
            _add_node(bars, node, f"{node.name} (job {node.job})" if is_told_by_job else node.name)
            running = running[:_MAX_RUNS]
        else:
            _add_gpus(bars, node.slots)
    parts: list[RenderableType] = [Text(), bars, *_and_more_line(len(snapshot.nodes) - _MAX_NODES, "node")]
    if best := snapshot.best:
        parts.append(_line(f"Best   {best.metric} {short(best.value)}  {best.label}", "green"))
    parts += [line for row in running for line in _running_lines(row)] + _and_more_line(
        len(snapshot.running) - len(running), "run"
    )
    if snapshot.waiting:
        parts += [_line(f"  {snapshot.waiting:,} waiting: {why}", "dim") for why in snapshot.why_waiting[:4]]
    return Group(*parts)


def _add_progress(grid: Table, snapshot: StatusSnapshot) -> None:
    done = sum(snapshot.ended.values())
    facts = [f"{done:,}/{snapshot.total:,}", *(f"{count:,} {status}" for status, count in snapshot.ended.items())]
    if snapshot.seconds_left:
        facts.append(f"ETA {show_duration(max(1, round(snapshot.seconds_left)))}")
    if snapshot.later_stages:
        facts.append(f"then {', '.join(snapshot.later_stages)}")
    grid.add_row(
        Text("Runs", "bold"),
        ProgressBar(snapshot.total, done, _BAR_WIDTH, complete_style="green"),
        _line("  ".join(facts)),
    )


def _add_node(grid: Table, node: NodeRow, title: str) -> None:
    """Adds a row for one node: a bar of its GPU memory in use, and counts of its runs and busy GPUs."""
    total = sum(slot.gpu.total or 0 for slot in node.slots)
    used = sum(slot.status.used or 0 for slot in node.slots)
    facts = [show_count(node.running, "run")]
    if node.slots:
        facts.append(f"{sum(bool(slot.runs) for slot in node.slots)}/{len(node.slots)} GPUs busy")
    if total:
        facts.append(f"{show_size(used)} / {show_size(total)}")
    bar = ProgressBar(total or 1, used, _BAR_WIDTH, complete_style="cyan")
    grid.add_row(_line(title, "bold"), bar, _line("  ".join(facts)))


def _add_gpus(grid: Table, slots: list[GpuSlot]) -> None:
    for slot in slots:
        total = slot.gpu.total
        used = slot.status.used
        memory = f"{show_size(used)} / {show_size(total)}" if total and used is not None else "memory unknown"
        state = {"ready": "", "leased": "", "stuck": "  not drained"}.get(slot.status.state, f"  {slot.status.state}")
        bar = ProgressBar(total or 1, used or 0, _BAR_WIDTH, complete_style="cyan" if slot.runs else "yellow")
        grid.add_row(Text(f"GPU {slot.gpu.index}", "bold"), bar, _line(f"{memory}  {slot.gpu.name}{state}"))


def _and_more_line(count: int, noun: str) -> list[Text]:
    """Returns a list with a line such as "and 3 more runs", or an empty list if `count` is not positive."""
    return [_line(f"  and {show_count(count, f'more {noun}')}", "dim")] if count > 0 else []


def _running_lines(row: RunningRow) -> list[Text]:
    """Returns the lines for one running run: its place, label and time, and then its latest metrics."""
    metrics = " ".join(f"{name}={short(value)}" for name, value in row.metrics.items())
    host = f"RAM {show_size(row.host_bytes)}" if row.host_bytes else ""
    place = describe_place(row.place).removeprefix("the ")
    label = row.label + (" (probing)" if row.is_probe else "")
    title = _line(f"  {place}  {label}  {show_duration(round(row.seconds))}  {host}")
    return [title, _line(f"    {sparkline(row.trend)}{metrics}", "cyan")] if metrics else [title]


def sparkline(values: list[float]) -> str:
    """Returns a sparkline followed by spaces, or "" for fewer than two values."""
    if len(values) < 2:
        return ""
    low = min(values)
    reach = max(values) - min(values)
    levels = ((value - low) / reach if 0 < reach < math.inf else 0.5 for value in values)
    return "".join(_BARS[round(level * (len(_BARS) - 1))] for level in levels) + "  "


def _empty_grid() -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(min_width=6, no_wrap=True)
    grid.add_column(width=_BAR_WIDTH)
    return grid


def _line(text: str, style: str = "") -> Text:
    """Returns text that is cut off, and not wrapped, at the terminal's edge."""
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")
