"""Warns when a script's argument parser ignores a param's flag, or reads `false` as True.

It only observes: the script gets the same parsed values.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from isorun.worker import client
from isorun.worker.hooks import when_imported

_OTHER_PARSERS = ("hydra", "fire", "absl.app")  # these read sys.argv themselves


def follow_argparse(args: list[str], seed: int | None, report_ignored: Callable[[list[str]], None]) -> None:
    """Watches argparse for params that the script ignores, and for `false` being read as True.

    Once the script has discarded a param's flag, each parse calls `report_ignored` with the names of the params that no
    parser has accepted.
    """
    run = client.current() if args else None
    # If isorun seeds the run itself, the script can safely ignore `--seed`, so that flag is not watched.
    names = {f"--{name}" for name in (run.params if run else ()) if name != "seed" or seed is None}
    # With `flags: {dashes: true}`, batch_size is passed as --batch-size.
    names |= {name.replace("_", "-") for name in names}
    if flags := {word: name[2:] for word in args if (name := word.partition("=")[0]) in names}:
        when_imported("argparse", lambda module: _watch_argparse(module.ArgumentParser, flags, report_ignored))
    if args:
        when_imported("argparse", lambda module: _watch_booleans(module.ArgumentParser))


def follow_fire(args: list[str]) -> None:
    """Warns if `false` is passed to the Fire library, which reads it as the string "false", a true value."""

    run = client.current() if any(word.endswith("false") for word in args) else None
    if run and any(value is False for value in run.params.values()):
        when_imported("fire.parser", _watch_fire)


def _watch_fire(parser: Any) -> None:
    """Patches Fire, to warn when it reads `false` as text."""
    if not (parse := getattr(parser, "DefaultParseValue", None)):
        return

    @functools.wraps(parse)
    def parse_value(text: Any) -> Any:
        if text == "false":
            client.warn("no_effect", "Fire reads `false` as text, which is true; write `flags: {booleans: python}`")
        return parse(text)

    parser.DefaultParseValue = parse_value


def _watch_argparse(parser_type: Any, unparsed: dict[str, str], report_ignored: Callable[[list[str]], None]) -> None:
    """Patches argparse, to report the params whose flags it leaves unparsed."""
    parse = parser_type.parse_known_args

    @functools.wraps(parse)
    def parse_known_args(parser: Any, args: Any = None, namespace: Any = None) -> Any:
        given = list(sys.argv[1:] if args is None else args)
        namespace, rest = parse(parser, given, namespace)
        with contextlib.suppress(Exception):
            note(sys._getframe(1), set(given), set(rest))
        return namespace, rest

    def note(caller: FrameType, given: set[str], rest: set[str]) -> None:
        file = caller.f_code.co_filename
        left = rest & unparsed.keys()
        is_users = caller.f_globals.get("__name__") != "argparse" and f"{os.sep}site-packages{os.sep}" not in file
        has_other_parser = any(name in sys.modules for name in _OTHER_PARSERS)
        is_dropped = is_users and bool(left) and not has_other_parser and _discards_unknown_args(file, caller.f_lineno)
        for word in (given - rest if is_dropped or not is_users else given) & unparsed.keys():
            del unparsed[word]
        dropped.update(left if is_dropped else ())
        if dropped:
            report_ignored(sorted({unparsed[word] for word in dropped & unparsed.keys()}))

    dropped: set[str] = set()
    parser_type.parse_known_args = parse_known_args


def _watch_booleans(parser_type: Any) -> None:
    """Patches argparse, to warn when `type=bool` reads `false` as True."""
    if not (convert := getattr(parser_type, "_get_value", None)):
        return

    @functools.wraps(convert)
    def get_value(parser: Any, action: Any, text: Any) -> Any:
        value = convert(parser, action, text)
        if action.type is bool and value and str(text).lower() in ("false", "0") and action.option_strings:
            flag = max(action.option_strings, key=len)
            fix = f"make it action='store_true', and list `{flag.lstrip('-')}` under `switches`"
            client.warn("no_effect", f"argparse's type=bool reads {flag}={text} as True; {fix}")
        return value

    parser_type._get_value = get_value


def _discards_unknown_args(file: str, line: int) -> bool:
    """Returns whether the `parse_known_args` call at this line discards the unknown arguments.

    They also count as discarded if the script does nothing but print or log them.
    """
    with open(file, "rb") as source:
        nodes = list(ast.walk(ast.parse(source.read())))

    def is_the_call(node: ast.AST) -> bool:
        if not isinstance(node, ast.Call) or getattr(node.func, "attr", "") != "parse_known_args":
            return False
        return node.lineno <= line <= (node.end_lineno or line)

    for node in nodes:
        if isinstance(node, ast.Subscript) and is_the_call(node.value):
            return getattr(node.slice, "value", None) == 0
        if isinstance(node, ast.Assign) and is_the_call(node.value) and isinstance(node.targets[0], ast.Tuple):
            name = getattr(node.targets[0].elts[-1], "id", None)
            return name == "_" or (name is not None and not _is_used_beyond_printing(name, nodes))
    return False


def _is_used_beyond_printing(name: str, nodes: list[ast.AST]) -> bool:
    shown = [node.test for node in nodes if isinstance(node, ast.If) and isinstance(node.test, ast.Name)]
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if getattr(call.func, "id", getattr(call.func, "attr", "")) in ("print", "info", "debug", "warn", "warning"):
            shown += [node for node in ast.walk(call) if isinstance(node, ast.Name)]
    reads = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    return any(node.id == name and node not in shown for node in reads)
