import time
from pathlib import Path

import isorun


def fit(x, seed=0):
    (isorun.current().dir / "model.txt").write_text(str(x))
    for step in range(9):
        isorun.log(loss=x + seed % 3 / 8 + 1 / (step + 1), size=x, step=step)
    time.sleep(20 if x > 4 else 0)


def test(model, step):
    return {"score": int(Path(model).read_text()) + step}


def resume_from_fixed_path(x):
    state = Path("last.ckpt")
    total = x + (int(state.read_text()) if state.exists() else 0)
    state.write_text(str(total))
    return {"loss": total}
