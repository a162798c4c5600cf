import time

import isorun


def fit(x, seed=0):
    (isorun.current().dir / "model.txt").write_text(str(x))
    for step in range(3):
        isorun.log(loss=x + seed / 8 + 1 / (step + 1), step=step)
    time.sleep(600 if x > 4 else 0)


def test(model):
    with open(model) as file:
        return {"score": int(file.read())}
