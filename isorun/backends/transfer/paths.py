"""Turns the sweep's paths in a message into the node's, and back."""

import os
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from isorun.backends.transfer.setup import Setup, Welcome
from isorun.model.params import map_texts
from isorun.store.folder import SNAPSHOT

T = TypeVar("T")

_ENDS_HERE = r"(?![^/\s\"',:;)\]}\\])"


class NodePaths:
    """Translates between paths on the sweep's machine and the paths of their copies on a node."""

    def __init__(self, setup: Setup, welcome: Welcome) -> None:
        self._setup = setup
        self._welcome = welcome
        self.copies: dict[str, str] = {}  # our folder → its copy on the node
        if welcome.folder:
            # /home/me/app is copied to FOLDER/project/home/me/app, so that a relative path such as `../lib` still
            # works.
            self.copies = {root: f"{welcome.folder}/project{root}" for root in setup.roots}
            self.copies[setup.output] = f"{welcome.folder}/output"
        self._originals = {copy: original for original, copy in self.copies.items()}
        # A code snapshot holds each file under its absolute path, as in OUTPUT/.isorun-snapshot/ID/home/me/app. The
        # pattern ends after ID, so that /home/me/app is then matched and replaced too.
        self._ours = re.compile(rf"(?<![\w.-])({_any_of(self.copies)}){_ENDS_HERE}(/{re.escape(SNAPSHOT)}/\w+(?=/))?")
        self._theirs = re.compile(f"({_any_of(self._originals)})")

    def there(self, text: str) -> str:
        """Returns the text with each path on the sweep's machine replaced by its counterpart on the node."""
        if text == sys.executable:
            return self._welcome.python
        if not self.copies:
            return text
        pieces = []
        at = 0
        while found := self._ours.search(text[at:]):
            pieces += [text[at : at + found.start()], self.copies[found[1]], found[2] or ""]
            at += found.end()
        return "".join([*pieces, text[at:]])

    def here(self, text: str) -> str:
        """Returns the text with each path on the node replaced by its counterpart on the sweep's machine."""
        return self._theirs.sub(lambda found: self._originals[found[1]], text) if self.copies else text

    def variables_there(self, env: dict[str, str]) -> dict[str, str]:
        """Returns a run's environment variables for use on the node.

        If its PATH or PYTHONPATH is `EXTRA:` plus this machine's value, it becomes `EXTRA:` plus the node's value.
        """
        env = dict(env)
        for name, theirs in self._welcome.variables.items():
            if (ours := os.environ.get(name)) and env.get(name, "").endswith(os.pathsep + ours):
                env[name] = os.pathsep.join(filter(None, [env[name].removesuffix(os.pathsep + ours), theirs]))
        return env


def with_texts_changed(message: T, change: Callable[[str], str]) -> T:
    """Returns a copy of a message with `change` applied to every string in it, including dict keys."""
    return msgspec.convert(_map_strings(msgspec.to_builtins(message), change), type(message))


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return map_texts(value, change)


def _any_of(folders: dict[str, str]) -> str:
    """Returns a regular expression that matches any of the folders.

    Longer paths come first, so that the output folder is matched before the project folder that usually contains it.
    """
    return "|".join(map(re.escape, sorted(folders, key=len, reverse=True))) or "(?!)"
