import json
import os
import re
import shutil
import subprocess

import pytest

MARKUP = "</script><img src=x onerror=document.title='hit'>"
TRAINING = """
import isorun
def fit(tag, seed):
    for step in range(5000):
        isorun.log(loss=seed + 1 / (step + 1), step=step)
    if tag != "plain":
        raise ValueError(tag)
"""


@pytest.fixture
def page(lab):
    lab.script(TRAINING)
    experiment = {"entry": "script.py:fit", "grid": {"tag": [MARKUP, "plain"]}, "seeds": [1, 3]}
    lab.write(experiment, objective={"metric": "loss", "goal": "min"})
    lab.sweep(code=1)
    return lab.dir / lab.isorun("report", "exp.yaml").stdout.strip()


def test_seeds_are_grouped_and_curves_thinned(lab, page):
    assert re.search(r"fit tag=plain +2/2 +2 ± 1.4", lab.isorun("results", "exp.yaml").stdout)
    data = json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])
    assert data["groups"][0]["objective"] == pytest.approx([2.0002, 2**0.5])
    steps, _ = data["runs"][data["groups"][0]["ids"][0]]["curves"]["loss"]
    assert len(steps) <= 401 and (steps[0], steps[-1]) == (0, 4999)
    assert "would be overwritten" in lab.isorun("report", "exp.yaml", "--out", "exp.yaml", code=2).stderr


def test_a_curve_follows_the_attempt_that_went_back_to_a_checkpoint(lab):
    lab.script("""import isorun
attempt = isorun.current().attempt
for step in range(4) if attempt == 1 else range(2, 5):
    isorun.log(loss=attempt, step=step)
assert attempt == 2""")
    lab.write({"entry": "script.py", "retries": 1})
    lab.sweep()
    page = lab.dir / lab.isorun("report", "exp.yaml").stdout.strip()
    (run,) = json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])["runs"].values()
    assert run["curves"]["loss"] == [[0, 1, 2, 3, 4], [1, 1, 2, 2, 2]]


def test_a_browser_draws_it_and_shows_users_text_as_text(page, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    flags = ["--headless", "--disable-gpu", "--no-first-run", *offline, f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    drawn = subprocess.run([browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=200)
    body = re.sub(r"(?s)<script.*?</script>", "", drawn.stdout)
    assert "<title>exp</title>" in body and "<img" not in body and "ValueError: &lt;/script&gt;&lt;img" in body
    assert body.count('js-plotly-plot"') == 3 and "2 ± 1.4" in body
