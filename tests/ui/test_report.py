import html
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
    assert re.search(r"fit tag=plain +2 +ok +2.0 ± 1.4", lab.isorun("results", "exp.yaml").stdout)
    data = json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])
    assert data["groups"][0]["objective"] == pytest.approx([2.0002, 2**0.5, 2, 0])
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


# Once the page is drawn, this notes what it shows, uses it as a reader would, and notes that too.
READER = """<script>
const seen = {};
const look = (done) => setTimeout(() => (document.body.ariaBusy === "false" ? done() : look(done)), 300);
const drawn = () => new Promise(look);
const rows = () => [...byId("ranking").rows].map((row) => [...row.cells].map((cell) => cell.textContent));
window.onerror = (error) => (document.body.dataset.seen = JSON.stringify({ error }));
(async () => {
  await drawn();
  seen.rows = rows();
  seen.plots = [...document.querySelectorAll("section:not([hidden]) > .js-plotly-plot")].map((plot) => plot.id);
  seen.dashes = byId("curves").data.map((trace) => trace.line?.dash);
  seen.best = byId("progress").data.at(-1).y;
  seen.remarks = byId("remarks").textContent;
  byId("filter").value = "lr < 2 pruned";
  byId("filter").oninput();
  await drawn();
  seen.filtered = rows();
  byId("ranking").tBodies[0].rows[0].click();
  seen.details = byId("details").open && byId("facts").textContent;
  seen.images = document.images.length;
  document.body.dataset.seen = JSON.stringify(seen);
})();
</script>"""
SEARCHED = """
import isorun, time
def fit(lr, tag):
    assert lr < 3, tag
    for step in range(3):
        isorun.log(loss=lr + (tag != "plain") + 1 / (step + 1), step=step)
    time.sleep(600 if (lr, tag) != (0.5, "plain") else 0)
"""


def test_a_browser_draws_it_filters_it_and_shows_users_text_as_text(lab, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    lab.script(SEARCHED)
    cases = [{"lr": lr, "tag": tag} for lr, tag in [(0.5, "plain"), (2, "plain"), (1, MARKUP), (3, MARKUP)]]
    lab.write(
        {"entry": "script.py:fit", "cases": cases, "early_stop": True}, objective={"metric": "loss", "goal": "min"}
    )
    ids = [record["id"][:8] for record in lab.sweep(code=1)]
    page = lab.dir / lab.printed("report").strip()
    page.write_text(page.read_text() + READER)
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    flags = ["--headless", "--disable-gpu", "--no-first-run", *offline, f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0) + ["--virtual-time-budget=20000"]
    drawn = subprocess.run([browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=200)
    seen = json.loads(html.unescape(re.search(r'data-seen="(.*?)"', drawn.stdout)[1]))
    assert seen["rows"][0][1:8] == ["#", "id", "name", "lr", "tag", "status", "best loss"], seen
    assert seen["rows"][1][1:8] == ["1", ids[0], "fit", "0.5", "plain", "ok", "0.8333"]
    assert seen["plots"] == ["curves", "progress", "against", "parallel", "timeline"] and "dot" in seen["dashes"]
    assert seen["best"] == pytest.approx([0.5 + 1 / 3] * 2)
    assert [row[1] for row in seen["filtered"][1:]] == [ids[2]] and f"{ids[0]} had 1.5 after 1" in seen["details"]
    assert MARKUP in seen["details"] and MARKUP in seen["remarks"] and not seen["images"]
