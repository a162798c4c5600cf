"""`--only`: the one rule by which every command picks runs."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from isorun.model.params import Params, label, version_key
from isorun.model.plan import Search

_SHORTEST_ID = 4
_SEED = re.compile(r" (parent\.)*seed=\d+")


class Labelled(Protocol):
    """A run, as the sweep file or the journal has it."""

    @property
    def id(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def label(self) -> str: ...

    @property
    def params(self) -> Params: ...

    @property
    def version(self) -> Any: ...


class Selection:
    """The runs that the globs of `--only` pick. With no glob, everything is picked.

    A glob can match a run's experiment name, the start of its id, its label with or without the seed, or the label of
    its search. Runs that are created after the command began are matched in the same way.
    """

    def __init__(self, globs: Sequence[str] = ()) -> None:
        self.globs = tuple(globs)

    def picks_run(self, run: Labelled, search_label: str | None) -> bool:
        """Returns whether any glob matches the run's name, id or label, or its search's label."""
        if not self.globs or self.picks_name(run.name) or any(_is_start_of_id(glob, run.id) for glob in self.globs):
            return True
        labels = [run.label, _SEED.sub("", run.label)]
        if run.version is not None:  # tables show the version after the name, so a glob may have it too
            versioned = label(run.name, {version_key(run.params): run.version})
            labels += [versioned, *(versioned + text.removeprefix(run.name) for text in labels)]
        return any(map(self.picks_name, labels)) or (search_label is not None and self.picks_name(search_label))

    def picks_search(self, search: Search) -> bool:
        return self.picks_name(search.experiment.name) or self.picks_name(search.label)

    def picks_name(self, name: str) -> bool:
        """Returns whether `--only` selects an experiment or label of this name."""
        return not self.globs or any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in self.globs)

    def first_unmatched(self, runs: Sequence[Labelled], names: Iterable[str]) -> str | None:
        """Returns the first glob that matches nothing, or None if every glob has a match.

        Each is tried against `runs`, and against `names`, the names and labels of searches and stages.
        """
        names = list(names)
        for glob in self.globs:
            alone = Selection([glob])
            if not any(map(alone.picks_name, names)) and not any(alone.picks_run(run, None) for run in runs):
                return glob
        return None


def _is_start_of_id(glob: str, id: str) -> bool:
    """Returns whether an `--only` selector is the start of this run id."""
    return len(glob) >= _SHORTEST_ID and id.startswith(glob.removesuffix("*"))
