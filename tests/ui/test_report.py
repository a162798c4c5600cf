"""The report, used in a real browser as a reader would."""

import itertools
import json
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from isorun.ui.report.importance import importance_of

from lab import ISORUN, until

LOSS = {"metric": "loss", "goal": "min"}
MARKUP = "</script><img src=x onerror=document.title='hit'>"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


class Reader:
    def __init__(self, browser, path, **options):
        self.page, self.errors = browser.new_page(offline=True, **options), []
        self.page.set_default_timeout(120_000)
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.goto(path.as_uri())
        self.settle()

    def settle(self):
        until(lambda: self.errors or self.page.evaluate("document.body.ariaBusy") == "false", 120)
        assert not self.errors

    def rows(self, table=0):
        body = self.page.locator("#tables table").nth(table)
        titles, *rows = body.evaluate("table => [...table.rows].map(row => [...row.cells].map(c => c.textContent))")
        return [dict(zip(titles, row, strict=True)) for row in rows]

    def filtered(self, text, column):
        self.page.fill("#filter", text)
        self.settle()
        return self.page.inner_text("#problems") or sorted(row[column] for row in self.rows())

    def traces(self, plot):
        return self.page.evaluate(f"byId('{plot}').data")


def read(browser, lab, *sources, **options):
    return Reader(browser, lab.dir / lab.isorun("report", *sources or [lab.file]).stdout.strip(), **options)


def data_of(lab):
    page = lab.dir / lab.isorun("report", "exp.yaml").stdout.strip()
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])


def test_a_long_curve_keeps_its_spikes_and_follows_the_attempt_that_went_back(lab):
    lab.script("""import isorun
attempt = isorun.current().attempt
for step in range(4000) if attempt == 1 else range(2000, 5000):
    isorun.log(loss={1234: 99, 3777: 0}.get(step, attempt), step=step)
assert attempt == 2""")
    lab.write({"entry": "script.py", "retries": 1})
    lab.sweep()
    (run,) = data_of(lab)["runs"].values()
    points = dict(zip((curve := run["curves"]["loss"])["x"], curve["y"], strict=True))
    assert curve["axis"] == "step" and len(points) <= 600 and (points[1234], points[3777], points[4999]) == (99, 0, 2)
    assert {value for step, value in points.items() if 2000 <= step < 3777} == {2}
    assert "would be overwritten" in lab.isorun("report", "exp.yaml", "--out", "exp.yaml", code=2).stderr


def test_the_param_that_decides_comes_first():
    settings = [(rate, width, kind) for rate in range(20) for width in (1, 2) for kind in ("a", None)]
    scores = [abs(rate - 9) + width for rate, width, _ in settings]
    rate, width, kind = (importance_of(values, scores) for values in zip(*settings, strict=True))
    assert rate > 0.6 > width > kind == 0 and importance_of([1, 2], [1, 2]) is None


SEARCHED = """
import isorun, time
def fit(lr, tag, ver, model, momentum=None):
    assert lr < 3, tag
    for step in range(3):
        isorun.log(loss=lr + 1 / (step + 1), step=step, size=-lr)
    isorun.log(train_loss=float("nan") if ver == "2" else 1)
    time.sleep(60 if lr == 2 else 0)
"""


def test_the_filter_means_what_it_says_and_keeps_the_readers_choices(browser, lab):
    lab.script(SEARCHED)
    rows = [(0.5, "plain", "1.1"), (0.4, "plain", "2"), (0.3, "a<b c", "1.01"), (2, "plain", "1.1"), (3, MARKUP, "1.1")]
    cases = [{"lr": lr, "tag": tag, "ver": ver, "model": {"name": "vit" if lr < 1 else "cnn"}} for lr, tag, ver in rows]
    cases[3]["momentum"] = 0.9
    lab.write(
        {"name": "tune", "entry": "script.py:fit", "cases": cases, "early_stop": {"behind": 1, "warmup": 1}},
        objective=LOSS,
    )
    records = lab.sweep(code=1)
    reader = read(browser, lab)
    page, pruned = reader.page, reader.rows()[3]
    assert (pruned["#"], pruned["status"], pruned["best loss"]) == ("(4)", "pruned (behind)", "2.333")
    assert {trace["name"]: len(trace["x"]) for trace in reader.traces("against")[:3]} == {
        "ok": 2,
        "diverged": 1,
        "pruned": 1,
    }
    assert all(trace["y"].count(None) == trace["x"].count(None) for trace in reader.traces("parallel"))
    assert reader.traces("trade-off")[-1]["y"] == pytest.approx([0.3 + 1 / 3])

    page.get_by_role("button", name="lr", exact=True).press("Enter")
    page.get_by_label("Draw tune lr=0.5").press("Space")
    ticks = page.evaluate("[...choices.ticks]")
    for text, expected in {
        "status=ok name=tune": ["0.3", "0.4", "0.5"],
        "model.name = cnn": ["2", "3"],
        "pruned (behind)": ["2"],
        "status='pruned (behind)'": ["2"],
        '"a<b c"': ["0.3"],
        "a<b": ["0.3"],
        'tag="a<b c"': ["0.3"],
        "<img": ["3"],
        "ver=1.1 lr<=2e0": ["0.5", "2"],
        "loss<0.8 momentum=null": ["0.3", "0.4"],
        "lrr<1": "No column is called “lrr”. “Columns” lists the names.",
        "status=diverged": ["0.4"],
        "status=fine": "“fine” is no status. Try ok, pruned, diverged, failed, oom, timeout, cancelled, interrupted, "
        "running, pending.",
        "lr=>1": "“>1” is not a number.",
        "lr<": "“lr<” needs a value.",
        "lr<abc": "“abc” is not a number.",
    }.items():
        assert reader.filtered(text, "lr") == expected, text
    reader.filtered("", "lr")
    assert [row["lr"] for row in reader.rows()] == ["0.3", "0.4", "0.5", "2", "3"]
    assert page.evaluate("[...choices.ticks]") == ticks and len(ticks) == 3

    page.get_by_text("Columns", exact=True).click(), page.get_by_label("dir", exact=True).check(), reader.settle()
    assert "dir" in reader.rows()[0]
    page.get_by_label("Details of tune lr=3").press("Enter")
    assert MARKUP in page.inner_text("#facts") and records[4]["dir"] in page.inner_text("#facts")
    assert MARKUP in page.inner_text("#remarks") and not page.evaluate("document.images.length") and not reader.errors


SPIKY = """
import isorun
def fit(lr, seed):
    for step in range(3000):
        isorun.log(loss=50 if step == 1234 else 0.01 if step == 2000 else 1, big=1e6 + step / 1000, step=step)
        assert not (lr == 2 and seed == 1 and step == 1000)
"""


def test_the_seeds_of_a_long_curve_keep_their_spikes_and_their_failures(browser, lab):
    lab.script(SPIKY)
    lab.write({"entry": "script.py:fit", "grid": {"lr": [1, 2]}, "seeds": [0, 1]}, objective=LOSS)
    lab.sweep(code=1)
    reader = read(browser, lab)
    drawn = {y for trace in reader.traces("curves") if trace["mode"] == "lines" for y in trace["y"]}
    assert {50, 0.01} <= drawn
    assert [x for trace in reader.traces("curves") if trace["mode"] == "markers" for x in trace["x"]] == [1000]
    assert reader.filtered("status=failed", "lr") == ["2"] and reader.filtered("status=ok", "lr") == ["1"]
    assert reader.page.evaluate("Object.values(data.runs)[0].curves.big.y.at(-1)") == 1000002.999 and not reader.errors


def test_the_score_that_chose_a_setting_is_no_axis_for_trade_offs(browser, lab):
    lab.script("def fit(n, seed): return {'loss': n + seed / 10, 'size': -n}")
    tune = {"name": "tune", "entry": "script.py:fit", "grid": {"n": [1, 2]}, "seeds": [0]}
    confirm = {"name": "confirm", "after": {"name": "tune", "top": 2, "inherit": True}, "seeds": [1, 2]}
    lab.write(tune, confirm, objective=LOSS)
    lab.sweep()
    reader = read(browser, lab)
    reader.page.select_option("#stage", label="confirm"), reader.settle()
    axes = reader.page.inner_text("#x-metric")
    assert "when chosen" in reader.rows(1)[0] and "size" in axes and "when chosen" not in axes


def test_a_u_shaped_effect_is_found_or_not_given_a_figure():
    assert importance_of(range(9), [abs(x - 4) for x in range(9)]) > 0.5
    assert importance_of(range(6), [abs(x - 2.5) for x in range(6)]) is None


STAGED = """
import fake_gpu, isorun, random
def fit(gap, seed, batch, **rest):
    held = fake_gpu.alloc(batch * 1000)
    for epoch in range(3):
        others = {f"val_{n}": n + epoch * gap for n in range(13)}
        isorun.log(epoch=epoch, loss=gap + 1 / (1 + epoch) + random.random() / 100, train_loss=-epoch, **others)
def test(model, seed):
    assert seed != 101, "no such file"
    return {"test_acc": 0.5}
"""


def test_nothing_of_a_staged_sweep_is_hidden_even_on_a_dark_phone(browser, lab):
    lab.fake_gpus(6, 6), lab.script(STAGED)
    cases = [{"gap": gap} | {f"p{n}": gap * n for n in range(1, 14)} for gap in (1, 2)]
    tune = {"name": "tune", "entry": "script.py:fit", "cases": cases, "seeds": 3, "params": {"batch": 8}}
    params = {"model": "{parent.dir}/m.pt", "seed": "{parent.params.seed}"}
    test = {"name": "test", "entry": "script.py:test", "after": {"name": "tune", "top": 1}, "params": params}
    lab.write(tune | {"batch": {"param": "batch"}}, test, objective=LOSS)
    records = lab.sweep(code=1)
    reader = read(browser, lab, color_scheme="dark", viewport={"width": 380, "height": 800})
    page = reader.page
    assert page.inner_text("#verdicts p") == lab.printed("results").splitlines()[-1].replace("`", "")
    assert "8 ok, 1 failed" in page.inner_text("#summary") and "no such file" in page.inner_text("#remarks")
    assert reader.rows(1)[0]["test_acc"] == "0.5 ± 0" and reader.rows()[0]["best loss"] in lab.printed("results")
    assert "train_loss" in page.inner_text("#metric") and len(reader.traces("against")) == 14
    assert page.evaluate("byId('curves').layout.xaxis.title.text") == "epoch"
    assert sum(trace.get("fill") == "toself" for trace in reader.traces("curves")) == 2
    lanes = {(trace["name"], lane) for trace in reader.traces("timeline") for lane in trace["y"]}
    assert {("ok", "GPU 0"), ("ok", "GPU 1"), ("oom", "GPU 0")} <= lanes
    domains = page.evaluate(
        "Object.values(byId('against').layout).filter(a => a.anchor?.[0] == 'x').map(a => a.domain)"
    )
    assert all(lower[1] < upper[0] for upper, lower in itertools.pairwise(domains))
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 29)"
    page.fill("#filter", "name=test status=ok"), reader.settle()
    assert not reader.rows(1), "one of its seeds has failed"
    page.fill("#filter", "name=test"), reader.settle(), page.get_by_label("Details of test").click()
    assert any(f"{record['dir']}/m.pt" in page.inner_text("#facts") for record in records[:3])


def test_a_live_page_keeps_the_readers_place_and_two_sweeps_share_one(browser, lab):
    lab.script("""import isorun, os, random, time
def fit(gap, seed):
    for step in range(4):
        while gap == 2 and step == 2 and not os.path.exists("wake"):
            time.sleep(0.05)
        isorun.log(loss=gap + random.random() / 100 - step / 10, step=step)""")
    lab.write({"entry": "script.py:fit", "grid": {"gap": [1, 2]}, "seeds": 3}, objective=LOSS)
    sweep = lab.start()
    until(lambda: lab.results()[3]["metrics"].get("step") == 1)
    assert until(lambda: "█▁" in lab.printed("status"))
    follower = lab.start(command=[*ISORUN, "report", lab.file, "--follow"])
    until((lab.output / "report.html").exists)
    reader = Reader(browser, lab.output / "report.html")
    assert reader.filtered("gap=2", "status") == ["1 running, 2 pending"]
    assert any(trace["x"][:3] == [0, 1, None] for trace in reader.traces("curves"))
    reader.page.evaluate("scrollTo(0, 150)")
    lab.wake()
    assert sweep.wait(60) == 0 and follower.wait(60) == 0
    until(lambda: "Written" in reader.page.inner_text("#summary")), reader.settle()
    assert [row["seeds"] for row in reader.rows()] == ["3"] and reader.page.evaluate("scrollY") >= 150

    lab.write({"entry": "script.py:fit", "params": {"gap": 0}, "seeds": 3}, objective=LOSS, output="new")
    lab.sweep()
    both = read(browser, lab, "runs/exp", "new")
    assert both.page.inner_text("#verdicts p").startswith("new fit is better than both others")
    assert len(both.rows(0)) == 2 and len(both.rows(1)) == 1 and len(both.traces("progress")[0]["x"]) == 9
