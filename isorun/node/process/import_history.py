"""Records which modules a training script imports, and which are safe to import ahead of a run.

The script's "leading" imports, those before any other code, are read from its source. The rest are learned from its
runs.
"""

from isorun.model.messages import PreloadSpec
from isorun.node.process import reports
from isorun.worker.preload import KNOWN_SAFE, is_known

_MAX_DEATHS = 3


class ImportHistory:
    """Which modules a warm worker can import before its run starts, as earlier runs of that script have shown."""

    def __init__(self, spec: PreloadSpec) -> None:
        self.leading = list(spec.leading)
        self.may_fork = spec.start != "spawn"
        self.has_run = False
        self.deaths = 0  # how many warm workers in a row have died or hung before a run's code began
        self._spec = spec
        # Each module, in the order of import → whether it is safe to import ahead of the run.
        self._safe: dict[str, bool] = {}
        self._is_given_up = False

    @property
    def modules(self) -> list[str] | None:
        """Returns the modules to preload after the script's first imports (`leading`).

        None means that no warm worker is to be used, so each run starts a fresh Python.
        """
        if self._is_given_up or self.deaths >= _MAX_DEATHS or not (self.leading or self.has_run or self._safe):
            return None
        # A module is unsafe if importing it before the run would have had a different effect. Modules imported after it
        # are not preloaded either, since they might import it.
        seen = list(self._safe)
        unsafe = [name for name, safe in self._safe.items() if not safe]
        if self._spec.modules is None:
            later = seen[: seen.index(unsafe[0])] if unsafe else seen
        else:
            later = [] if unsafe else list(self._spec.modules)
        # With nothing to preload, use a warm worker only if the user asked for `forkserver`, since forking would save
        # only milliseconds.
        return later if self.leading or later or (self.may_fork and self._spec.start == "forkserver") else None

    def note_import(self, module: str, *, is_safe: bool) -> None:
        self._safe[module] = is_safe and self._safe.get(module, True)

    def note_too_early(self, module: str) -> None:
        """Stops preloading a module that a run would have loaded differently, and the modules that follow it.

        That happens if the script sets a variable such as OMP_NUM_THREADS before the import, or changes `sys.path`.
        """
        if module in self.leading:
            del self.leading[self.leading.index(module) :]
        self._safe[module.partition(":")[0]] = False

    def note_problem(self, problem: reports.Declined) -> str | None:
        """Reacts to a warm worker's problem by no longer forking, or by preloading fewer modules or none.

        If the user should be told, returns the end of the sentence "runs of train.py ...", such as "start cold".
        """
        module = problem.module or ""
        is_listed = self._spec.modules is not None and problem.module not in self.leading
        if problem.only_for_forks and (is_listed or is_known(module)):
            was_asked_for = self.may_fork and self._spec.start == "forkserver"
            self.may_fork = False
            return "are not forked" if was_asked_for else None
        if module in self.leading:
            del self.leading[self.leading.index(module) :]
        elif module and not is_listed and module not in KNOWN_SAFE:
            self._safe[module] = False
        elif not self._is_given_up:
            self._is_given_up = True
            return "start cold"
        return None
