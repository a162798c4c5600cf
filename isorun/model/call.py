"""The work that one `isorun run` command adds to a sweep."""

from msgspec import Struct


class Call(Struct, frozen=True):
    """The runs and experiments that one command, such as an `isorun run`, is about."""

    runs: frozenset[str] = frozenset()  # ids of the runs that are known in advance
    # Identity hashes of the command's searches, races and stages, whose runs are not known yet.
    open_ended: frozenset[str] = frozenset()
    identities: frozenset[str] = frozenset()  # identity hashes of all its experiments
    retry_failed: bool = False
    env: dict[str, str] = {}

    def includes(self, run_id: str, identity: str | None) -> bool:
        """Returns whether a run belongs to this command. `identity` is its experiment's identity hash."""
        return run_id in self.runs or identity in self.open_ended
