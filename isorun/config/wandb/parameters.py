"""W&B's `parameters`, as fixed params and as a grid or a search's space."""

import math
from typing import Any

from isorun.config.problems import brief, suggest
from isorun.config.tree import YamlNode
from isorun.config.wandb.reading import Reading
from isorun.model.axis import Range, comparable
from isorun.model.params import Params

_KEYS = ("value", "values", "probabilities", "distribution", "min", "max", "q", "mu", "sigma", "a", "b", "parameters")
_UNIFORM = ("int_uniform", "uniform", "log_uniform", "log_uniform_values", "inv_log_uniform", "inv_log_uniform_values")
_BELL_SHAPED = ("normal", "log_normal", "beta")
_DISTRIBUTIONS = [f"{prefix}{name}" for name in (*_UNIFORM, *_BELL_SHAPED) for prefix in ("", "q_")]
_MAX_IN_A_GRID = 10_000
_LARGEST_EXPONENT = 600


def convert(node: YamlNode | None, reading: Reading, *, is_grid: bool, prefix: str = "") -> tuple[Params, Params]:
    """Converts W&B's `parameters`, and returns the fixed params and the varied ones.

    A varied param under nested `parameters` gets a dotted name, such as `optim.lr`. A fixed one stays in its dict.
    """
    fixed: Params = {}
    varied: Params = {}
    for name, child in reading.keys(node, "`parameters`").items():
        title = f"`{brief(prefix + name)}`"
        keys = reading.keys(child, title, _KEYS)
        if "parameters" in keys:
            fixed[name], inner = convert(keys["parameters"], reading, is_grid=is_grid, prefix=f"{prefix}{name}.")
            varied |= inner
        elif "value" in keys:
            fixed[name] = reading.value(keys["value"])
        elif "values" in keys:
            varied[prefix + name] = _read_choices(keys, title, reading)
        else:
            axis = _read_range(keys, child, title, reading)
            varied[prefix + name] = _grid_values(axis, child, title, reading) if is_grid else _as_space_entry(axis)
    return fixed, varied


def _read_choices(keys: dict[str, YamlNode], title: str, reading: Reading) -> list[Any]:
    if not (isinstance(keys["values"].value, list) and (values := reading.value(keys["values"]))):
        reading.problems.stop(
            keys["values"].line, f"`values` of {title} must be a list, not {keys['values'].describe()}"
        )
    distinct = list({comparable(value): value for value in values}.values())
    if "probabilities" in keys or len(distinct) < len(values):
        reading.note(keys["values"], f"each value of {title} is now as likely as any other")
    return distinct


def _read_range(keys: dict[str, YamlNode], node: YamlNode, title: str, reading: Reading) -> Range:
    has_integers = all(name in keys and type(keys[name].value) is int for name in ("min", "max"))
    written = keys["distribution"].text if "distribution" in keys else "int_uniform" if has_integers else "uniform"
    if written not in _DISTRIBUTIONS:
        hint = suggest(written, _DISTRIBUTIONS, "give it `value`, `values`, or `min` and `max`")
        reading.problems.stop(node.line, f"{title} has no distribution that isorun knows{hint}")
    kind = written.removeprefix("q_")
    low, high = _bounds(kind, keys, node, reading)
    step = reading.number(keys, "q", node, 1.0) if written != kind else 1 if kind == "int_uniform" else None
    is_log = "log" in kind
    if low > high or (is_log and low <= 0) or (step is not None and step <= 0):
        reading.problems.stop(node.line, f"{title} holds no value; check its `min`, `max` and `q`")
    if step:  # W&B rounds values to multiples of `q`
        first, last = round(low / step), round(high / step)
        if is_log and not first:
            reading.note(node, f"{title} is never 0, to which W&B rounded its lowest values")
        low, high = (
            _round_off_float_noise(max(count, 1) * step if is_log else count * step) for count in (first, last)
        )
    if kind in _BELL_SHAPED:
        reading.note(node, f"{title} is drawn evenly from {low} to {high}, and not from a {kind} distribution")
    if type(step) is not int:
        low, high = float(low), float(high)
    return Range(name=title, low=low, high=high, log=is_log, step=step)


def _bounds(kind: str, keys: dict[str, YamlNode], node: YamlNode, reading: Reading) -> tuple[float, float]:
    """Returns the lowest and highest value of a W&B distribution, as real values rather than exponents."""
    if kind == "beta":
        return 0.0, 1.0
    if kind in _BELL_SHAPED:
        middle = reading.number(keys, "mu", node, 0.0)
        spread = 2 * reading.number(keys, "sigma", node, 1.0)
        low, high = _round_off_float_noise(middle - spread), _round_off_float_noise(middle + spread)
    else:
        low, high = reading.number(keys, "min", node), reading.number(keys, "max", node)
    if "log" not in kind or kind.endswith("_values"):
        return low, high
    if max(abs(low), abs(high)) > _LARGEST_EXPONENT:
        reading.problems.stop(node.line, f"the bounds of {kind} are exponents; for real values, write {kind}_values")
    low, high = (-high, -low) if kind.startswith("inv_") else (low, high)
    if 0 < low < high < 1 and kind == "log_uniform":
        reading.note(node, "the bounds of log_uniform are exponents, as in W&B; log_uniform_values may have been meant")
    return float(f"{math.exp(low):.6g}"), float(f"{math.exp(high):.6g}")


def _round_off_float_noise(number: float) -> float:
    return number if type(number) is int else float(f"{number:.12g}")


def _as_space_entry(axis: Range) -> list[Any] | Params:
    """Returns a range as it is written under `search.space` in a sweep file."""
    if axis.low == axis.high or (type(axis.low) is int and (axis.low, axis.high) == (0, 1)):
        return list(dict.fromkeys([axis.low, axis.high]))
    step = {"step": axis.step} if axis.step and (axis.step != 1 or type(axis.step) is float) else {}
    return {"min": axis.low, "max": axis.high} | ({"log": True} if axis.log else {}) | step


def _grid_values(axis: Range, node: YamlNode, title: str, reading: Reading) -> list[float]:
    """Returns the values that a W&B grid takes from a range.

    Raises UsageError if there are too many, or if the distribution is not `int_uniform` or `q_uniform`.
    """
    written = node.value["distribution"].text if "distribution" in node.value else "int_uniform"
    if written not in ("int_uniform", "q_uniform") or not axis.step or axis.size > _MAX_IN_A_GRID:
        why = "has too many values" if axis.step else "is a continuous range, and has too many values"
        reading.problems.stop(node.line, f"{title} {why} for a grid; list them, or write `method: random`")
    if written == "int_uniform":
        return list(axis.values())
    # In a grid, W&B counts up from `min`, and stops short of `max`.
    low, high = (reading.number(node.value, name, node) for name in ("min", "max"))
    return [
        _round_off_float_noise(low + count * axis.step)
        for count in range(math.ceil(_round_off_float_noise((high - low) / axis.step)))
    ] or [low]
