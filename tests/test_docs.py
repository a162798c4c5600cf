"""The manual's examples are sweep files that `plan` accepts, and its links lead somewhere."""

import re
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from isorun.ui.cli import main

from lab import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), ROOT / "CHANGELOG.md"]
EXAMPLES = {
    f"{page.relative_to(ROOT)} {at}": text
    for page in PAGES
    for at, text in enumerate(re.findall(r"(?s)```yaml\n(.*?)```", page.read_text()), 1)
    if yaml.safe_load(text)
}
FUNCTIONS = "def fit(**params): ...\ndef test(**params): ...\n"
BASE_CONFIG = (
    "{optim: {lr: 0.1}, learning_rate: 1, output_dir: out, push_to_hub: true, report_to: all, save_strategy: x}"
)


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.mark.parametrize("name", EXAMPLES)
def test_plan_accepts_each_example(name, tmp_path, monkeypatch):
    text, folder = EXAMPLES[name], tmp_path / "project"
    if isinstance(keys := yaml.safe_load(text), dict) and "experiments" not in keys:  # only the top of a file
        text += "experiments: [{entry: train.py}]\n"
    for file in re.findall(r"[\w/]+\.(?:py|sh)\b", text):
        put(folder / file.lstrip("/"), FUNCTIONS)
        put(tmp_path / file.lstrip("/"), FUNCTIONS)
    for file in re.findall(r"config_file: (\S+)", text):
        put(folder / file, BASE_CONFIG)
    for environment in re.findall(r"python: ([\w./]+)", text):
        put(folder / environment / "bin/python", f'#!/bin/sh\nexec {sys.executable} "$@"')
    put(folder / "exp.yaml", text)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    done = CliRunner().invoke(main.commands["plan"], [str(folder / "exp.yaml")], catch_exceptions=False)
    assert done.exit_code == 0 and re.search(r"\d+ runs?", done.output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
