"""Driver behaviour that the stand-in library lacks: MIG, and GPUs that cannot tell."""

from types import SimpleNamespace

import pynvml
import pytest

from isorun.node.gpu.claim import GpuClaim
from isorun.node.gpu.nvml import GpuSnapshot
from isorun.node.gpu.tracker import NodeGpus
from isorun.node.host_info import HostInfo

GIB = 1 << 30


@pytest.fixture
def driver(monkeypatch):
    """GPU 0 is whole. GPU 1 has two MIG instances, and refuses questions about itself."""

    def refuse(code):
        raise pynvml.NVMLError(code)

    def memory(handle, version=None):
        if handle == "GPU-1b":
            refuse(pynvml.NVML_ERROR_NO_PERMISSION)
        return refuse(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND) if version else SimpleNamespace(total=8 * GIB, used=5)

    is_responding = {
        "Init": lambda: None,
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": ["GPU-0a", "GPU-1b"].__getitem__,
        "DeviceGetUUID": lambda handle: handle.encode(),
        "DeviceGetName": lambda handle: "card",
        "DeviceGetComputeMode": lambda handle: 0,
        "DeviceGetMigMode": lambda handle: [handle == "GPU-1b"] * 2,
        "DeviceGetMaxMigDeviceCount": lambda handle: 7,
        "DeviceGetMigDeviceHandleByIndex": lambda _, at: f"MIG-{at}" if at < 2 else refuse(pynvml.NVML_ERROR_NOT_FOUND),
        "DeviceGetGpuInstanceId": lambda handle: int(handle[-1]) + 3,
        "DeviceGetComputeInstanceId": lambda handle: 0,
        "DeviceGetMemoryInfo": memory,
        "DeviceGetComputeRunningProcesses": lambda handle: [],
        "DeviceGetGraphicsRunningProcesses": lambda handle: refuse(pynvml.NVML_ERROR_NOT_SUPPORTED),
    }
    for name, answer in is_responding.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)


@pytest.mark.parametrize(
    "inherited, uuids",
    [
        ("0,1", ["GPU-0a", "MIG-0", "MIG-1"]),
        ("MIG-1", ["MIG-1"]),
        ("MIG-GPU-1b/3/0", ["MIG-0"]),
        ("GPU-0,7,1", ["GPU-0a"]),
        ("GPU-", []),
        ("", []),
    ],
)
def test_mig_instances_are_gpus_pinned_by_uuid(driver, monkeypatch, inherited, uuids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    cards = NodeGpus(HostInfo())
    assert list(cards.by_uuid) == uuids
    assert [cards.pin([uuid])["CUDA_VISIBLE_DEVICES"] for uuid in uuids] == uuids
    assert all(status.used == 5 for status in cards.statuses().values())


def claim_on(before):
    return GpuClaim(before, exists=lambda pid: pid < 100)


def test_without_sizes_per_process_the_cards_total_decides():
    claim = claim_on(GpuSnapshot(GIB, {9: None}))
    claim.observe(GpuSnapshot(4 * GIB, {9: None, 1: None}), {1})
    assert claim.held == 3 * GIB
    releases = [claim.release(GpuSnapshot(used, {9: None})) for used in (4 * GIB, GIB, None)]
    assert releases == ["unclear", "back", "unknown"]  # the stranger may have grown


def test_a_stranger_who_leaves_does_not_hide_a_leak():
    claim = claim_on(GpuSnapshot(5 * GIB, {9: 5 * GIB}))
    claim.observe(GpuSnapshot(7 * GIB, {9: 5 * GIB, 1: 2 * GIB}), {1})
    assert claim.release(GpuSnapshot(2 * GIB, {})) == "held"


def test_a_foreign_pid_that_stays_is_no_proof_either_way():
    claim = claim_on(GpuSnapshot(0, {}))
    claim.observe(GpuSnapshot(GIB, {5000: GIB}), {1})
    assert [claim.release(now) for now in (GpuSnapshot(GIB, {5000: GIB}), GpuSnapshot(0, {}))] == ["unclear", "back"]
