import os

from isorun.worker.appending import AppendingFile


def test_a_replaced_file_is_followed_without_leaking_a_descriptor(tmp_path):
    (path := tmp_path / "metrics").touch()
    file = AppendingFile(str(path))
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(50):
        (tmp_path / "new").touch(), (tmp_path / "new").replace(path), file.append(b"point\n")
    assert path.read_text() == "point\n" and len(os.listdir("/proc/self/fd")) < before + 10
