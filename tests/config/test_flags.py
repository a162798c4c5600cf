"""The table of docs/script.md, against the real parsers."""

import contextlib
import io
import re
import sys
from dataclasses import dataclass, field

import pytest
import yaml

from isorun.config.placeholders import Placeholders
from isorun.model.plan import FlagStyle
from isorun.policy.endings.usage_errors import usage_hint

from lab import ROOT

PARAMS = {"batch_size": 8, "use_amp": False, "fast": True, "sizes": [8, 16]}


def with_argparse(words):
    import argparse

    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--use-amp", action="store_true")
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("--sizes", type=int, nargs="+")
    return vars(parser.parse_args(words))


def with_click(words):
    import click

    @click.command()
    @click.option("--batch-size", type=int)
    @click.option("--use-amp/--no-use-amp", default=True)
    @click.option("--fast/--no-fast")
    @click.option("--sizes", type=int, multiple=True)
    def train(**params):
        return params | {"sizes": list(params["sizes"])}

    try:
        return train.main(words, standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(2)


def with_fire(words):
    import fire

    return fire.Fire(lambda batch_size, use_amp, fast, sizes: locals(), words)


def with_absl(words):
    from absl import flags

    flags.DEFINE_integer("batch_size", 1, "", flag_values=(values := flags.FlagValues()))
    flags.DEFINE_bool("use_amp", True, "", flag_values=values)
    flags.DEFINE_bool("fast", False, "", flag_values=values)
    flags.DEFINE_list("sizes", [], "", flag_values=values)
    values(["train.py", *words])
    return values.flag_values_dict() | {"sizes": list(map(int, values.sizes))}


@dataclass
class Settings:
    batch_size: int = 1
    use_amp: bool = True
    fast: bool = False
    sizes: list[int] = field(default_factory=list)


def with_tyro(words):
    import tyro

    return vars(tyro.cli(Settings, args=words))


def with_transformers(words):
    from transformers.hf_argparser import HfArgumentParser

    return vars(HfArgumentParser(Settings).parse_args_into_dataclasses(words)[0])


PARSERS = {
    "argparse": with_argparse,
    "click": with_click,
    "Fire": with_fire,
    "absl": with_absl,
    "tyro": with_tyro,
    "HfArgumentParser": with_transformers,
}


def words_for(style):
    return Placeholders(PARAMS, frozenset(), style, {}).words(["{flags}"])


@pytest.mark.parametrize("name", PARSERS)
def test_the_documented_style_passes_every_value(name):
    keys = re.search(rf"(?m)^\| {name}[^|]*\| `(.*?)`", (ROOT / "docs/script.md").read_text())[1]
    assert PARSERS[name](words_for(FlagStyle(**yaml.safe_load(keys)))) == PARAMS


@pytest.mark.parametrize("name", ["argparse", "click", "tyro", "HfArgumentParser"])
def test_following_the_hints_leads_to_a_style_that_works(name):
    style = FlagStyle()
    for _ in range(4):
        with contextlib.redirect_stderr(said := io.StringIO()), contextlib.suppress(SystemExit):
            assert PARSERS[name](words_for(style)) == PARAMS
            return
        hint = re.search(r"`flags: (.*)`", usage_hint(PARAMS, style, said.getvalue()))
        assert hint, said.getvalue()
        style = FlagStyle(**yaml.safe_load(hint[1]))
    pytest.fail(f"still refused with {style}")


def test_a_negation_that_does_not_exist_leads_on_to_a_switch():
    hint = usage_hint({"amp": False}, FlagStyle(booleans="negated"), "Error: No such option: --no-amp")
    assert hint == "; try `flags: {booleans: switch}`"


def test_nanogpts_assertion_gets_a_hint_and_a_bug_gets_none():
    refusal = "exec(open('configurator.py').read())\n  File \"<string>\", line 42, in <module>\nAssertionError\n"
    assert usage_hint(PARAMS, FlagStyle(), refusal) == "; try `flags: {booleans: python}`"
    assert usage_hint(PARAMS, FlagStyle(), "ValueError: use_amp is not supported") == ""


def test_a_nested_boolean_is_negated_as_tyro_wants():
    style = FlagStyle(booleans="negated", lists="repeated", separator=" ")
    words = Placeholders({"optim.amp": False, "k": [1, 2]}, frozenset(), style, {}).words(["{flags}"])
    assert words == ["--optim.no-amp", "--k", "1", "--k", "2"]


def test_a_forgotten_breakpoint_points_to_debug():
    assert "`isorun debug`" in usage_hint({}, None, "bdb.BdbQuit (train.py:7)")
