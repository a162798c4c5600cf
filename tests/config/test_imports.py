import pytest

from isorun.config.imports import read_imports


@pytest.mark.parametrize(
    ("source", "leading"),
    [
        ("import os, numpy\nfrom yaml import load, dump", ["numpy", "yaml:load,dump"]),
        ("import numpy\nlog = logging.getLogger()\nclass A: pass\nimport yaml", ["numpy", "yaml"]),
        ("import helper, yaml", ["pandas", "yaml"]),
        ("import numpy, setup_paths, yaml", ["numpy"]),
        ("import numpy, os\nos.environ['A'] = '1'\nimport yaml", ["numpy"]),
        ("import numpy\nconfigure()\nimport yaml", ["numpy"]),
        ("try:\n    import apex\nexcept ImportError:\n    pass\nimport yaml", []),
        ("if TYPE_CHECKING:\n    import pandas\nimport yaml", ["yaml"]),
        ("if __name__ == '__main__':\n    import pandas", []),
        ("def fit(n):\n    import numpy\n    if n:\n        import yaml", ["numpy"]),
        ("import torch\ndef fit(): torch.optim.SGD()", ["torch", "torch._dynamo"]),
        ("import torch\ndef fit():\n    os.environ['TORCH_LOGS'] = 'all'\n    torch.optim.SGD()", ["torch"]),
        ("import numpy\n(", []),
    ],
)
def test_only_what_is_imported_before_any_effect_leads(tmp_path, source, leading):
    (tmp_path / "helper.py").write_text("import pandas")
    (tmp_path / "setup_paths.py").write_text("import sys\nsys.path.append('vendor')")
    (tmp_path / "train.py").write_text(source)
    assert list(read_imports(tmp_path / "train.py", "fit", [tmp_path]).leading) == leading
