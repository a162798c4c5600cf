"""Runs on_machines.py beside a real sshd and a real Ray, and checks the parts that need neither."""

import os
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isorun.backends.transfer import files, node_side, project_files
from isorun.backends.transfer.connection import setup_for
from isorun.backends.transfer.fetching import Fetcher
from isorun.backends.transfer.files import FileInfo
from isorun.backends.transfer.paths import NodePaths
from isorun.backends.transfer.setup import Welcome
from isorun.config.load import load
from isorun.model.errors import UsageError
from isorun.store import incoming

from lab import ROOT


@pytest.mark.parametrize("kind", ["ssh", "ray"])
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_on_machines(kind, marks):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    rig = [ROOT / "tests/rig/machines", kind]
    if why := subprocess.run([*rig, "--why-not"], env=env, capture_output=True, text=True).stdout:
        pytest.skip(why.strip())
    inner = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-m", marks, "tests/backends/on_machines.py"]
    done = subprocess.run([*rig, *inner], env=env, cwd=ROOT, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"hosts": ["-oProxyCommand=x"]}, "is no host's name"),
        ({"hosts": ["a;b"]}, "is no host's name"),
        ({"hosts": ["a:22"]}, "~/.ssh/config"),
        ({"hosts": ["a", {"name": "a"}]}, "listed twice"),
        ({"hosts": "a"}, "must be a list"),
        ({"hosts": ["a"], "ray": {}}, "keep one of them"),
    ],
)
def test_wrong_machines_are_refused(keys, said):
    with pytest.raises(UsageError, match=said):
        load({"experiments": [{"command": "true"}]} | keys)


def setup_in(folder, **keys):
    return setup_for(load({"workdir": str(folder), "experiments": [{"command": "true"}]} | keys), "ssh")


def test_a_node_gets_what_git_does_not_ignore_and_what_is_shipped_up_to_a_limit(tmp_path):
    for name in ("a.py", "new/b.py", "secret.yaml", "data/small/x", "data/big", "runs/sweep/journal.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True), (tmp_path / name).write_text("x")
    (tmp_path / ".gitignore").write_text("data\nsecret.yaml")
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    setup = setup_in(tmp_path, ship=["data/small"])
    assert set(project_files.list_project(tmp_path, setup)) == {".gitignore", "a.py", "new/b.py", "data/small/x"}
    os.truncate(tmp_path / "new/b.py", 2 << 30)
    with pytest.raises(UsageError, match="mostly by `new`"):
        project_files.list_project(tmp_path, setup)


@given(st.sampled_from(["", "--out=", '{"a": "']), st.sampled_from(["", "/x.pt", "/runs/sweep/a", "2/x", ".bak"]))
def test_paths_go_there_and_back(before, after):
    paths = NodePaths(setup_in(ROOT), Welcome("n", "/node", "python", None, {}, [], 1))
    there = paths.there(text := f"{before}{ROOT}{after}")
    assert paths.here(there) == text and ("/node" in there) == (after[:1] in ("", "/"))
    assert ("/node/output/a" in there) == ("runs" in after)


def test_nothing_that_a_node_lists_leads_outside_the_runs_folder(tmp_path):
    class Node:
        def list(self, _):
            links = {"out": str(tmp_path), "up": "../..", "here": ".", "chain": "here/..", "latest": "good"}
            names = ["good", "../evil", "/evil", "a/../../evil", "out/evil", "up/evil"]
            listed = dict.fromkeys(names, FileInfo("file", 1, 1, 0o4777))
            return listed | {name: FileInfo("link", target=target) for name, target in links.items()}

        def download(self, _, ours, info):
            files.write_piece(f"{ours}.partial", 0, b"x"), files.put_in_place(ours, f"{ours}.partial", info)

    order = type("Order", (), {"files": type("Paths", (), {"run_dir": f"{tmp_path}/o/run", "log": "", "metrics": ""})})
    paths = type("Paths", (), {"there": staticmethod(lambda path: "/node/run")})
    Fetcher(order, f"{tmp_path}/o", None, Node(), paths).fetch_folder(is_final=True)
    run = tmp_path / "o/run"
    written = [Path(folder, name) for folder, _, names in os.walk(tmp_path) for name in names]
    assert all(path.resolve().is_relative_to(run) for path in [*written, *run.iterdir()])
    assert (run / "latest").read_text() == "x" and (run / "good").stat().st_mode & 0o7000 == 0


def test_the_same_contents_are_sent_once_whatever_their_name_or_time(tmp_path):
    node = node_side._Node(None, str(tmp_path))
    node._folder = str(tmp_path / "node")
    written = []

    class Channel:
        def call(self, name, *args):
            return {"copy_known": node._copy_known, "put_in_place": node._put_in_place}[name](*args)

        def start_call(self, _, path, offset, data):
            written.append(data), (done := Future()).set_result(files.write_piece(path, offset, data))
            return done

    def send(text, name):
        (tmp_path / "a.py").write_text(text)
        info = files.DigestCache().added_to(str(tmp_path), {"a.py": files.info_of(f"{tmp_path}/a.py")})["a.py"]
        files.NodeFiles(Channel()).upload(f"{tmp_path}/a.py", f"{node._folder}/{name}", info, lambda: None)
        assert Path(node._folder, name).read_text() == text

    send("one", "a.py"), send("one", "a.py"), send("one", "snapshot/a.py")
    assert written == [b"one"]
    send("two", "a.py"), send("one", "b.py")  # a.py no longer holds what it was sent with
    assert written == [b"one", b"two", b"one"]


def test_a_folder_that_a_kill_left_half_replaced_comes_back(tmp_path):
    (old := tmp_path / incoming.FOLDER / "run.old").mkdir(parents=True)
    (old / "model.pt").touch()
    incoming.tidy(tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["run", "model.pt"]
