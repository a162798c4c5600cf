"""A notebook's function counts as changed exactly when what it computes may have."""

import pytest

from isorun.config.function import pickled


def fingerprint(data):
    cell = {"__name__": "__main__"}
    exec(f"import logging, numpy, torch\nDATA = {data}\ndef fit():\n    return DATA", cell)
    return pickled(cell["fit"]).code_hash


@pytest.mark.parametrize(
    "data",
    [
        "numpy.full(5000, {})",
        "numpy.array(['a', [{}]], dtype=object)",
        "torch.full([5000], {}.0, requires_grad=True)",
        "torch.full([3], {}, dtype=torch.bfloat16)",
        "torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.full([3], {})))",
        "torch.manual_seed({}) and torch.nn.Sequential(torch.nn.Linear(2, 2))",
        "[0] * 5000 + [{}, logging.getLogger('train')]",
    ],
)
def test_changed_data_is_noticed_and_equal_data_is_not(data):
    assert fingerprint(data.format(1)) == fingerprint(data.format(1)) != fingerprint(data.format(2))


@pytest.mark.parametrize(
    "code",
    [
        "class A:\n    def f(self): return {}\nclass DATA(A): pass",
        "class DATA:\n    @staticmethod\n    def f(): return {}",
        "class DATA:\n    @classmethod\n    def f(cls): return {}",
        "class DATA:\n    @property\n    def f(self): return {}",
        "class A:\n    def f(self): return {}\nDATA = A().f",
    ],
)
def test_an_edit_is_noticed_in_every_kind_of_method(code):
    first, again, edited = (fingerprint("None\n" + code.format(number)) for number in (1, 1, 2))
    assert first == again != edited
