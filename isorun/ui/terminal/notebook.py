"""The live view in a Jupyter notebook, as one output that is updated in place."""

import importlib
import io
import time
from collections import deque

from rich.console import Console
from rich.text import Text

from isorun.model.notices import Level
from isorun.scheduler.snapshot import StatusSnapshot
from isorun.ui.terminal.live import message, render

_PAGE = '<pre style="font-family: monospace; line-height: 1.3">{code}</pre>'
_MAX_MESSAGES = 200
_REDRAW_SECONDS = 0.5


class NotebookView:
    """The view of a running sweep in the output of a notebook's cell."""

    def __init__(self) -> None:
        self._messages: deque[Text] = deque(maxlen=_MAX_MESSAGES)
        self._output = importlib.import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)
        self._next_draw = 0.0

    def open(self) -> None:
        """Does nothing, since `__init__` has already made the notebook output.

        The output is not made here because this method runs on the printing thread, and Jupyter could then attach it to
        the wrong cell.
        """

    def say(self, at: time.struct_time, text: str, level: Level) -> None:
        """Adds a message above the live view, unless it is routine."""
        if level != "routine":
            self._messages.append(message(at, text, level))

    def show(self, snapshot: StatusSnapshot) -> None:
        if time.monotonic() >= self._next_draw:
            self._next_draw = time.monotonic() + _REDRAW_SECONDS
            self._draw(snapshot)

    def close(self) -> None:
        """Removes the live view, and leaves only the messages in the cell's output."""
        self._draw(None)

    def _draw(self, snapshot: StatusSnapshot | None) -> None:
        console = Console(file=io.StringIO(), record=True, width=120, force_jupyter=False, color_system="standard")
        for part in [*self._messages, *([render(snapshot)] if snapshot else [])]:
            console.print(part)
        forms = {"text/plain": console.export_text(clear=False)}
        self._output.update(forms | {"text/html": console.export_html(code_format=_PAGE, inline_styles=True)}, raw=True)
