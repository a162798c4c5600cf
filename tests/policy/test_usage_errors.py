import pytest

from isorun.policy.endings.usage_errors import usage_hint


@pytest.mark.parametrize(
    ("output", "hints"),
    [
        ("error: argument --steps: invalid int value: '100000.0'", True),
        ("Invalid value for '--steps': '100000.0' is not a valid integer.", True),
        ("TypeError: 'float' object cannot be interpreted as an integer", True),
        ("error: argument --size: invalid int value: 'big'", False),
        ("ValueError: 100000.0 is too many", False),
    ],
)
def test_a_float_where_an_integer_was_wanted_says_what_to_write(output, hints):
    assert ("write `steps: 100000`" in usage_hint({"lr": 0.1, "scale": 1.0, "steps": 1e5}, None, output)) == hints
