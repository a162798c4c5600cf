"""Silence, places in the user's code, and errors that are the machine's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isorun.model.messages import AttemptEnded
from isorun.policy.endings import stacks
from isorun.policy.endings.silence import Silence
from isorun.policy.endings.verdict import disk_error, judge, place_of_oom

SITE = "/p/.venv/lib/python3.11/site-packages"


def traceback(*frames, error="AssertionError"):
    lines = (f'  File "{file}", line {line}, in {name}\n    x = 1\n' for file, line, name in frames)
    return f"Traceback (most recent call last):\n{''.join(lines)}{error}\n"


def ended(log, code=1, **more):
    return AttemptEnded(run_id="a", exit_code=code, log_tail=log, workdir="/p", hardware="H100", **more)


def first_stall(gaps):
    """How far into the last gap between outputs the warning comes."""
    silence, now = Silence(0), 0
    for count, gap in enumerate(gaps):
        for _ in range(gap):
            silence.observe(now := now + 1, count)
            if count == len(gaps) - 1 and silence.is_stall:
                return silence.seconds
    return None


@pytest.mark.parametrize(
    ("gaps", "after"), [([1, 1, 5000], 600), ([5000], 600), ([599], None), ([500, 1200], None), ([500, 5000], 1500)]
)
def test_a_stall_is_ten_minutes_of_silence_and_far_more_than_ever_before(gaps, after):
    assert first_stall(gaps) == after


def test_time_spent_suspended_is_no_silence():
    silence = Silence(0)
    for now in (1, 2, 9000):
        silence.observe(now, "the same")
    assert not silence.is_stall


@pytest.mark.parametrize(
    ("log", "error"),
    [
        (
            traceback(("/p/train.py", 9, "<module>"), ("/p/a/b.py", 3, "fit"), (f"{SITE}/torch/x.py", 1, "f")),
            "AssertionError (a/b.py:3, in fit)",
        ),
        (traceback(("train.py", 9, "<module>"), ("/src/editable/lib.py", 1, "f")), "AssertionError (train.py:9)"),
        (traceback(("/elsewhere/t.py", 2, "f"), ("index.pyx", 1, "g")), "AssertionError (/elsewhere/t.py:2, in f)"),
        (traceback(("/usr/lib/python3.11/runpy.py", 2, "f"), ("<string>", 1, "g")), "AssertionError"),
        (
            traceback(("/p/t.py", 2, "fit"), error="KeyError: Caught KeyError in DataLoader worker process 0.")
            + "Original "
            + traceback(("/p/data.py", 7, "__getitem__"), error="KeyError: 3"),
            "KeyError: 3 (data.py:7, in __getitem__)",
        ),
    ],
)
def test_a_failure_names_the_users_line(log, error):
    assert judge(ended(log)).error == error


def test_a_crash_names_the_line_of_the_thread_that_crashed():
    log = "Fatal Python error: Segmentation fault\n\nCurrent thread 0x1 (most recent call first):\n"
    log += '  File "/p/caf\\xe9.py", line 4 in inner\n  File "/p/t.py", line 8 in outer\n\n'
    log += 'Thread 0x2 (most recent call first):\n  File "/p/t.py", line 20 in other\n'
    assert judge(ended(log, code=-11)).error.endswith("(café.py:4, in inner)")


def test_an_oom_names_what_called_the_model():
    frames = [("/p/t.py", 9, "main"), (f"{SITE}/trainer.py", 1, "prediction_step"), ("/p/net.py", 3, "forward")]
    log = traceback(*frames, error="RuntimeError: CUDA out of memory.")
    assert place_of_oom(ended(log)) == "net.py:3, in forward, under main and prediction_step"


@given(st.lists(st.sampled_from(['  File "', "\\x", "é.py", '", line 1 in f\n', "Thread (most recent call first):\n"])))
def test_any_dump_can_be_read(pieces):
    assert all(frame.line == 1 for frame in stacks.frames_in_dump("".join(pieces)))


@pytest.mark.parametrize(
    ("error", "is_disk"),
    [
        ("OSError: [Errno 122] Disk quota exceeded: 'ckpt.pt'", True),
        ("RuntimeError: [enforce fail at inline_container.cc:424] . unexpected pos 128 vs 64", True),
        ('SafetensorError: IoError(Os { code: 28, kind: StorageFull, message: "" })', True),
        ("sqlite3.OperationalError: database or disk is full", True),
        ("OSError: 1000 requested and 496 written", True),
        ("OSError: Not enough disk space. Needed: 80 GiB", True),
        ("OSError: [Errno 28] inotify_add_watch: No space left on device", False),
        ("ValueError: not enough space in the replay buffer", False),
        ("openai.RateLimitError: quota exceeded", False),
    ],
)
def test_a_full_disk_in_a_librarys_words(error, is_disk):
    assert bool(disk_error(ended(traceback(error=error)))) == is_disk


@pytest.mark.parametrize(
    ("error", "fullness", "status"),
    [
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", 0.99, "interrupted"),
        ("RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution", 0, "interrupted"),
        ("pynvml.NVMLError_GpuIsLost: GPU is lost", 0, "failed"),
        ("RuntimeError: CUDA error: device-side assert triggered", 0, "failed"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", 0, "failed"),
        ("ValueError: Some modules are dispatched on the CPU or the disk.", 0, "oom"),
        ("ValueError: You are trying to offload the whole model to the disk.", 0, "oom"),
        ("XlaRuntimeError: FAILED_PRECONDITION: DNN library initialization failed.", 0.95, "oom"),
        ("XlaRuntimeError: FAILED_PRECONDITION: DNN library initialization failed.", 0.1, "failed"),
    ],
)
def test_whose_fault_an_error_is(error, fullness, status):
    assert judge(ended(traceback(error=error), gpu_fullness=fullness)).status == status
