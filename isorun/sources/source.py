"""What the driver needs of a source of runs."""

import abc
from pathlib import Path

from isorun.model.call import Call
from isorun.model.notices import Notice
from isorun.scheduler.events import Event


class RunSource(abc.ABC):
    is_working = False  # on a proposal for which a GPU may be waiting, so that the next poll should come soon

    @abc.abstractmethod
    def poll(self) -> list[Event]:
        """Its new proposals. It is asked on every turn of the loop, so slow work belongs in a background thread."""

    @abc.abstractmethod
    def is_exhausted(self) -> bool:
        """Asked when nothing runs or waits. The sweep ends only if no proposal can still come."""

    def join(self, request: Path, call: Call) -> bool:
        """Returns whether it takes up this `isorun run`, and will acknowledge its request. It may be asked again."""
        return False

    def hear(self, notice: Notice) -> None:  # noqa: B027
        """Gets each notice, such as a run's ending, once the journal has it."""

    def close(self) -> None:  # noqa: B027
        """The sweep is over."""
