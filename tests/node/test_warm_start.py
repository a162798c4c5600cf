"""A warm worker is as fresh as a cold one, and whatever is wrong with it costs only time."""

import subprocess
from pathlib import Path

import psutil
import pytest

from lab import name_of, statuses, until

BOTH = pytest.mark.parametrize("start", ["spawn", "auto"])
HEADER = """
import atexit, ctypes, os, sys, threading, time, isorun
from trainings import *
WARM = "numpy" in sys.modules
def fit(n, **params):
"""
FOOTER = """
    import numpy
    see(n=n, warm=WARM, env=dict(os.environ), cwd=os.getcwd(), draw=numpy.random.rand(), dir=str(isorun.current().dir))
    print("run", n)
    n and params.get("stay") and wait_for_wake()
"""


def write(lab, body="", runs=3, top=None, **keys):
    lab.script(HEADER + "".join(f"    {line}\n" for line in body.strip("\n").splitlines()) + FOOTER)
    lab.write({"entry": "script.py:fit", "grid": {"n": list(range(runs))}, **keys}, **(top or {}))


def warm(lab):
    return [one["warm"] for one in lab.seen()]


@BOTH
def test_runs_start_warm_with_everything_that_is_their_own(lab, start):
    write(lab, top={"start": start}, cwd="{run_dir}", env={"TAG": "n={n}"}, runs=2)
    records = lab.sweep()
    assert warm(lab) == [True, True] and len({one["draw"] for one in lab.seen()}) == 2
    for n, (record, one) in enumerate(zip(records, lab.seen(), strict=True)):
        assert (one["env"]["TAG"], one["cwd"], one["env"]["PWD"], one["dir"]) == (f"n={n}", *[record["dir"]] * 3)
        assert Path(record["attempts"][0]["log"]).read_text() == f"run {n}\n"
    assert not lab.survivors()


@pytest.mark.slow
def test_seeded_runs_draw_the_same_warm_or_cold(lab):
    lab.script(
        "import isorun, lightning, numpy, random, torch\n"
        "isorun.log(r=[random.random(), numpy.random.rand(), torch.rand(1)])"
    )
    lab.write({"entry": "script.py", "grid": {"n": [0, 1]}, "seeds": [5]})
    first, second = lab.sweep()
    lab.write({"entry": "script.py", "seeds": [5]}, preload=[])
    assert lab.sweep()[0]["metrics"] == first["metrics"] == second["metrics"]


def test_an_import_that_follows_other_code_is_learnt_from_the_first_run(lab):
    write(lab, "print(end='')", top={"start": "forkserver"})
    lab.sweep()
    assert warm(lab) == [False, True, True]


def install(lab, library):
    """Each import of it adds a line to `imports`."""
    count = f"with open({str(lab.dir / 'imports')!r}, 'a') as file: print(file=file)\n"
    lab.script(count + library, "site-packages/library.py")
    lab.env |= {"PYTHONPATH": str(lab.dir / "site-packages"), "PYTHONDONTWRITEBYTECODE": ""}
    lab.script("import library, trainings\ndef fit(n, **_): trainings.see(n=n, value=library.value())")
    lab.write({"entry": "script.py:fit", "grid": {"n": [0, 1, 2]}})


def test_imports_are_paid_for_once(lab):
    install(lab, "value = int")
    assert statuses(lab.sweep()) == ["ok"] * 3 and (lab.dir / "imports").read_text() == "\n"


@pytest.mark.parametrize(
    "library",
    [
        "import random; value = random.Random().random",
        "import random; drawn = random.random(); value = lambda: drawn",
        "import os; fd = os.open(__file__, os.O_RDONLY)\nvalue = lambda: os.getpid() / (os.read(fd, 4) == b'with')",
        "import concurrent.futures as f, os; pool = f.ThreadPoolExecutor(1); pool.submit(int).result()\n"
        "value = lambda: pool.submit(os.getpid).result(20)",
    ],
    ids=["a generator", "a draw", "a file", "a thread"],
)
def test_runs_share_nothing_that_an_import_has_made(lab, library):
    install(lab, library)
    assert statuses(lab.sweep()) == ["ok"] * 3 and len({one["value"] for one in lab.seen()}) == 3


def test_a_package_that_is_upgraded_meanwhile_is_imported_anew(lab):
    install(lab, "value = lambda: 'old'")
    upgrade = "import os; os.replace('new.py', 'site-packages/library.py')"
    lab.script("value = lambda: 'newer'", "new.py")
    lab.script((lab.dir / "script.py").read_text() + f"; n or exec({upgrade!r})")
    lab.sweep()
    assert [one["value"] for one in lab.seen()] == ["old", "newer", "newer"]


def test_a_stop_does_not_wait_for_the_imports(lab):
    install(lab, "import time; time.sleep(600)")
    sweep = lab.start()
    until((lab.dir / "imports").exists)
    sweep.terminate()
    assert sweep.wait(60) == 143 and statuses(lab.results()) == ["interrupted", "pending", "pending"]
    until(lambda: not lab.survivors())


def test_a_library_that_only_some_runs_import_is_not_loaded_for_the_others(lab):
    install(lab, "")
    write(lab, "import numpy\nif n == 0: import library\nassert n == 0 or 'library' not in sys.modules")
    assert statuses(lab.sweep()) == ["ok"] * 3 and warm(lab) == [True] * 3


@pytest.mark.parametrize("where", ["entry", "helper"])
def test_a_variable_set_before_the_import_makes_an_entry_start_cold(lab, where):
    lab.script("import os\nos.environ['OPENBLAS_NUM_THREADS'] = '1'", "helper.py")
    write(
        lab, "import helper" if where == "helper" else "if n == 2: os.environ['A'] = '1'", top={"start": "forkserver"}
    )
    lab.sweep()
    assert warm(lab) == [False] * 3


def test_an_import_path_for_some_params_makes_an_entry_start_cold(lab):
    write(lab, "if n == 2: sys.path.insert(0, 'patched')")
    lab.sweep()
    assert warm(lab) == [False] * 3


def test_preload_can_be_turned_off(lab):
    write(lab, top={"preload": []})
    lab.sweep()
    assert warm(lab) == [False] * 3


@BOTH
@pytest.mark.parametrize("library", ["raise OSError('broken')", "import os; os._exit(1)", "driver"])
def test_an_unfit_worker_is_replaced_by_a_cold_start(lab, start, library):
    if library == "driver":  # one that has been started, by its own account
        source, driver = "int cuDeviceGetCount(int *count) { return 0; }", lab.dir / "libcuda.so.1"
        compile = ["cc", "-shared", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", driver]
        subprocess.run(compile, input=source, text=True, check=True)
        library = f"import ctypes; ctypes.CDLL({str(driver)!r})"
    lab.script(library, "site/library.py")
    lab.env["PYTHONPATH"] = str(lab.dir / "site")
    write(lab, top={"start": start, "preload": ["numpy", "library"]})
    assert [len(record["attempts"]) for record in lab.sweep()] == [1] * 3 and warm(lab) == [False] * 3


def test_a_module_of_the_users_is_not_shadowed_by_a_preloaded_one(lab):
    lab.script("MINE = True", "bdb.py")
    write(lab, "import bdb; assert bdb.MINE", top={"preload": ["pdb"]})
    assert statuses(lab.sweep()) == ["ok"] * 3 and "start cold" in lab.said


def test_a_standby_that_was_killed_costs_no_run(lab):
    write(lab, params={"stay": True}, top={"start": "spawn"})
    sweep = lab.start()
    until(lambda: len(lab.seen()) == 2)
    node = psutil.Process(lab.seen()[1]["parent"]).parent()
    (standby,) = until(
        lambda: [one for keeper in node.children() for one in keeper.children() if one.pid != lab.seen()[1]["pid"]]
    )
    standby.kill()
    lab.wake()
    assert sweep.wait(60) == 0 and [one["n"] for one in lab.seen()] == [0, 1, 2]


@BOTH
@pytest.mark.parametrize("victim", ["sweep", "keeper"])
def test_a_warm_run_is_cleaned_up_like_any_other(lab, start, victim):
    write(lab, "if n == 1: litter()", top={"start": start}, params={"stay": True})
    sweep = lab.start()
    until(lambda: len(lab.seen()) == 3)
    assert lab.seen()[2]["warm"]
    psutil.Process(sweep.pid if victim == "sweep" else lab.seen()[2]["parent"]).kill()
    if victim == "keeper":
        until(lambda: len(lab.seen()) == 4)
        assert "sleep" not in [name_of(process) for process in lab.survivors()]
        lab.wake()
    sweep.wait(60)
    until(lambda: not lab.survivors())


SAVERS = {
    "a file": "HELD.append(open('kept', 'w')); HELD[-1].write('kept')",
    "a file that a library holds": "sys.held = open('kept', 'w'); sys.held.write('kept')",
    "a wrapped file": "import gzip; HELD.append(gzip.GzipFile(fileobj=open('z', 'w+b'), mode='w'))\n"
    "HELD[-1].write(b'x')\n"
    "HELD.append(open('kept', 'w+b')); HELD[-1].write(b'kept')",
    "a weak finalizer": "import torch, weakref; weakref.finalize(torch.library, Path('kept').write_text, 'kept')",
    "an exit hook": "atexit.register(Path('kept').write_text, 'kept')",
    "a thread": "threading.Timer(0.3, Path('kept').write_text, ['kept']).start()",
    "C's stdio": "c = ctypes.CDLL(None); c.fopen.restype = ctypes.c_void_p\n"
    "c.fputs(b'kept', ctypes.c_void_p(c.fopen(b'kept', b'w')))",
    "a finalizer": "fd = os.open('kept', os.O_CREAT | os.O_WRONLY)\n"
    "HELD.append(type('Saver', (), {'__del__': lambda _, write=os.write: write(fd, b'kept')})())",
    "a native destructor": "ctypes.CDLL(str(HERE / 'saver.so'))",
    "a native destructor in folders named like safe packages": "import shutil\n"
    "os.makedirs(lib := 'envs/torch/nvidia/numpy/triton'); ctypes.CDLL(shutil.copy(HERE / 'saver.so', lib))",
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_quick_exit_loses_nothing(lab, saver):
    source = '#include <stdio.h>\n__attribute__((destructor)) void save(void) { fputs("kept", fopen("kept", "w")); }'
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", lab.dir / "saver.so"], input=source, text=True, check=True
    )
    write(lab, SAVERS[saver], runs=2, top={"start": "forkserver"}, cwd="{run_dir}")
    assert [Path(record["dir"], "kept").read_text() for record in lab.sweep()] == ["kept"] * 2 and warm(lab)[1]


def test_a_quick_exit_loses_nothing_that_a_library_loaded_ahead_still_holds(lab):
    """As when transformers has brought in HDF5 or Arrow, and the run leaves one of their files open."""
    source = """#include <fcntl.h>
    #include <unistd.h>
    static int fd = -1;
    void begin(void) { fd = open("kept", O_CREAT | O_WRONLY, 0666); }
    __attribute__((destructor)) void save(void) { write(fd, "kept", 4); }"""
    install(lab, "")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", lab.dir / "hdf.so"], input=source.encode(), check=True)
    lab.script(f"import ctypes; hdf = ctypes.CDLL({str(lab.dir / 'hdf.so')!r})", "site-packages/transformers.py")
    write(lab, "import numpy, transformers; transformers.hdf.begin()", runs=1, cwd="{run_dir}")
    assert Path(lab.sweep()[0]["dir"], "kept").read_text() == "kept" and warm(lab) == [True]


def test_a_warm_run_with_a_stuck_thread_still_runs_its_exit_hooks(lab):
    body = "threading.Thread(target=time.sleep, args=[600]).start(); atexit.register(isorun.log, hook=1)"
    write(lab, body, runs=2, exit_timeout=0.3, grace=600)
    assert [record["metrics"] for record in lab.sweep()] == [{"hook": 1}] * 2 and warm(lab)[1]
