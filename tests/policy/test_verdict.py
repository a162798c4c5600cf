"""The messages are the libraries' own; the logs around them are composed, and the kinds model-labelled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isorun.model.messages import AttemptEnded
from isorun.policy.endings.verdict import confirmation_delay, judge

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB."
LAUNCHER = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n=====\ntrain.py FAILED"


def traceback(exception, source="step()", prefix=""):
    text = f'Traceback (most recent call last):\n  File "train.py", line 9, in main\n    {source}\n{exception}'
    return "".join(f"{prefix}{line}\n" for line in text.split("\n"))


def verdict(log="", exit_code=1, **evidence):
    ended = AttemptEnded(run_id="a", exit_code=exit_code, log_tail=log, **evidence)
    return judge(ended)


@pytest.mark.parametrize(
    "kind, exception",
    [
        ("gpu", OOM),
        ("gpu", "RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58"),
        ("gpu", "RuntimeError: CUDA driver error: out of memory"),
        ("gpu", "RuntimeError: Triton Error [CUDA]: out of memory"),
        ("gpu", "RuntimeError: cusolver error: CUSOLVER_STATUS_ALLOC_FAILED"),
        ("gpu", "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        ("gpu", "pycuda._driver.MemoryError: cuMemAlloc failed: out of memory"),
        ("gpu", "MemoryError: std::bad_alloc: out_of_memory: CUDA error at: cuda_memory_resource.hpp"),
        (
            "gpu",
            "ResourceExhaustedError: Graph execution error:\n\n  (0) RESOURCE_EXHAUSTED:  OOM when allocating tensor",
        ),
        ("host", "RuntimeError: DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        ("host", "pyarrow.lib.ArrowMemoryError: realloc of size 64 failed"),
        ("host", "MemoryError: std::bad_alloc"),
        ("shm", "RuntimeError: unable to allocate shared memory(shm) for file </torch_1_2_3>: No space left on device"),
        ("shm", "RuntimeError: unable to write to file </torch_18692_1954506624>"),
        (
            None,
            "RuntimeError: unable to open shared memory object </torch_5_0> in read-write mode: Too many open files",
        ),
        (None, "grpc._channel._InactiveRpcError: RESOURCE_EXHAUSTED: Received message larger than max"),
        (None, "ImportError: libgomp.so.1: cannot allocate memory in static TLS block"),
        (None, "NameError: name 'OutOfMemoryError' is not defined"),
        (None, "RuntimeError: CUDA error: too many resources requested for launch"),
    ],
)
def test_a_message_means_the_same_from_a_log_and_from_a_worker(kind, exception):
    for found in (verdict(traceback(exception)), verdict(exceptions=[exception], finish="raised")):
        assert (found.status, found.oom) == ("oom" if kind else "failed", kind)


@pytest.mark.parametrize(
    "kind, log",
    [
        (None, traceback("KeyError: 'a'", source='if "CUDA out of memory" in errors["a"]:')),
        (None, traceback(OOM) + traceback("KeyError: 'a'")),
        (None, traceback(OOM) + "step 10 loss 2\nstep 20 loss nan\ngiving up\n"),
        (
            None,
            traceback(OOM) + "skipping batch\n" + traceback("TypeError: x", prefix="[rank0]: ") + traceback(LAUNCHER),
        ),
        (None, "CUDA out of memory, retrying with half the batch\nno such dataset\n"),
        (None, "W0101 WARNING: CUDA_ERROR_OUT_OF_MEMORY while probing\n"),
        ("gpu", traceback(OOM) + "Epoch 0:  10%|#  | 1/10\rEpoch 0:  10%|#  | 1/10\nwandb: epoch 1\nwandb: step 2\n"),
        ("gpu", traceback(OOM) + "Exception ignored in: <function _del>\n" + traceback("AttributeError: x")),
        ("gpu", traceback(OOM, prefix="\x1b[31m")),
        ("gpu", traceback(OOM) + traceback("subprocess.CalledProcessError: returned non-zero exit status 1.")),
        ("gpu", traceback(OOM, prefix="[rank1]: ") + "step 7\n" + traceback("RuntimeError: x", prefix="[rank0]: ")),
        ("gpu", f"╭─ Traceback (most recent call last) ─╮\n│ train.py:9 │\n╰──╯\n{OOM[6:]}\n"),
        (
            "gpu",
            "epoch 3\nterminate called after throwing 'c10::Error'\n  what():  CUDA error: out of memory",
        ),
        (None, traceback(OOM) + "".join(f"{{'loss': 2.{n}, 'epoch': 0.{n}}}\n" for n in range(9)) + "loss is NaN"),
        (None, traceback(OOM) + "".join(f"\r {n}0%|#  | {n}/10 [00:01<00:09]" for n in range(9)) + "\nloss is NaN"),
        ("gpu", traceback(OOM) + "step 1\nstep 2\nstep 3\nstep 4\n" + traceback(LAUNCHER)),
        ("gpu", traceback(OOM) + "training failed, skipping evaluation\n"),
        ("gpu", traceback(OOM) + "Saving checkpoint at step 5\nSaved epoch 1\nRetrying (Retry(total=2))\n"),
        ("gpu", traceback(OOM) + traceback("RuntimeError: Engine failed. See root cause above.")),
        ("host", traceback("MemoryError", prefix="2026-01-05 10:00:01 | ").replace("01 | Mem", "02 | Mem")),
        ("host", "memory allocation of 4096 bytes failed\n"),
    ],
)
def test_only_the_fatal_part_of_a_log_counts(kind, log):
    assert verdict(log).oom == kind


def test_an_oom_that_was_survived_does_not_explain_a_later_crash():
    found = verdict(traceback(OOM) + "step 11 loss 2\n", exit_code=-11)
    assert (found.status, found.error.split(";")[0]) == ("failed", "was killed by SIGSEGV")


def test_a_launcher_is_not_named_as_the_cause():
    assert (
        verdict(traceback("TypeError: bad lr", prefix="[rank0]: ") + traceback(LAUNCHER)).error
        == "TypeError: bad lr (train.py:9, in main)"
    )


def test_sigkill_is_an_oom_only_if_the_kernel_counted_one():
    assert [verdict(exit_code=-9, kernel_oom_kill=counted).oom for counted in (True, False)] == ["host", None]
    assert verdict(traceback("KeyError: 1"), kernel_oom_kill=True).oom is None


def test_an_unclear_cudnn_error_is_judged_by_the_card():
    log = traceback("RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")
    assert [verdict(log, gpu_fullness=full).oom for full in (0.98, 0.4, None)] == ["gpu", None, None]


@given(st.lists(st.text() | st.sampled_from([*traceback(OOM).splitlines(), "step 1", "Exception ignored", ""])))
def test_any_failure_gets_one_line(lines):
    found = verdict("\n".join(lines))
    assert found.status in ("failed", "oom") and found.error and "\n" not in found.error


@pytest.mark.parametrize(
    ("facts", "elsewhere", "in_a_job"),
    [
        ({"exit_code": 0, "finish": "returned"}, 0, 0),
        ({"exit_code": -9, "stop_reason": "timeout"}, 0, 0),
        ({"exit_code": 0}, 0.25, 1),
        ({"exit_code": 1, "finish": "raised"}, 0.25, 1),
        ({"exit_code": -9, "finish": "returned"}, 1, 1),
        ({"exit_code": 143}, 1, 1),
        ({"exit_code": 0, "finish": "terminated"}, 1, 1),
        ({"stop_reason": "lost_keeper"}, 1, 1),
    ],
)
def test_only_endings_that_a_dying_node_could_explain_are_doubted(facts, elsewhere, in_a_job):
    ended = AttemptEnded(run_id="a", **facts)
    assert [confirmation_delay(ended, in_batch_job=in_job) for in_job in (False, True)] == [elsewhere, in_a_job]
