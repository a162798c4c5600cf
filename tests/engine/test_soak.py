from soak import soak


def test_random_signals_break_no_promise(tmp_path):
    assert soak(tmp_path, signals=40, seed=0) == []
