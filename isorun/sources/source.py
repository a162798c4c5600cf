"""What the driver needs of a source of runs."""

import abc
from pathlib import Path

from isorun.model.call import Call
from isorun.model.notices import Notice
from isorun.scheduler.events import Event


class RunSource(abc.ABC):
    """Something that proposes runs to the scheduler, such as the sweep file or a search."""

    is_working = False  # True while it works on a proposal, so that the next poll should come soon

    @abc.abstractmethod
    def poll(self) -> list[Event]:
        """Returns this source's new proposals, as events for the scheduler.

        It is called on every pass of the driver's loop, so slow work belongs in a background thread.
        """

    @abc.abstractmethod
    def is_exhausted(self) -> bool:
        """Returns whether this source has nothing more to propose. It is called when nothing runs or waits."""

    def join(self, request: Path, call: Call) -> bool:
        """Offers this source an `isorun run` call that wants to join the running sweep.

        Returns whether the source takes the call and will answer its `request` file. The same call can be offered more
        than once.
        """
        return False

    def hear(self, notice: Notice) -> None:  # noqa: B027
        """Receives each notice, such as a run's ending, once the journal has it."""

    def close(self) -> None:  # noqa: B027
        """Frees this source's threads and processes, once the sweep is over."""
