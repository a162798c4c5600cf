"""A thread for work that can block, so that the sweep's main loop never has to wait for it."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundThread:
    """Runs jobs one at a time, in order.

    It is a daemon thread, so a stuck job does not keep Python from exiting, as it would with ThreadPoolExecutor.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run_jobs, name=f"isorun-{name}", daemon=True).start()

    @property
    def backlog(self) -> int:
        """Returns how many jobs are waiting for the thread."""
        return self._jobs.qsize()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        self._jobs.put((job, future := Future[T]()))
        return future

    def close(self) -> None:
        """Ends the thread once it has done the jobs that it has been given."""
        self._jobs.put(None)

    def _run_jobs(self) -> None:
        for job, future in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
