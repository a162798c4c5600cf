"""The messages with which libraries say that memory ran out. The first rule that matches decides."""

import re
from typing import NamedTuple

from isorun.model.outcome import OomKind


class Rule(NamedTuple):
    """An out-of-memory message of one library, and the kind of memory that it is about."""

    kind: OomKind
    source: str
    pattern: str


# fmt: off
RULES = [
    Rule("shm",  "DataLoader",   r"killed by signal: Bus error|bus error encountered in worker"),
    Rule("shm",  "torch",        r"unable to (write to|resize|allocate shared memory\(shm\) for) file </torch_.*"
                                 r"(No space left|Success|Resource temporarily|>\s*$)"),
    Rule("shm",  "torch",        r"unable to mmap \d+ bytes from file </torch_"),
    Rule("shm",  "NCCL",         r"(creating|extend) (shared memory segment )?/dev/shm/nccl"),
    Rule("shm",  "NCCL",         r"posix_fallocate failed ?: No space left"),
    Rule("shm",  "Python",       r"No space left on device: '/(dev/shm/|psm_)"),

    Rule("host", "torch",        r"DefaultCPUAllocator: (can't allocate|not enough) memory"),
    Rule("host", "DataLoader",   r"DataLoader worker \(pid \d+\) is killed by signal: Killed"),
    Rule("host", "TensorFlow",   r"OOM when allocating tensor.* by allocator (\w*cpu|\w+_host_bfc)"),
    Rule("host", "cuDNN",        r"CUDNN_STATUS_\w*HOST_ALLOCATION_FAILED"),
    Rule("host", "Ray",          r"node running low on memory|RayOutOfMemoryError|killed due to memory pressure"),
    Rule("host", "Slurm",        r"Detected \d+ oom[-_]kill event|task \d+: Out Of Memory|Exceeded \w+ memory limit"),

    Rule("gpu",  "torch",        r"\b(CUDA|HIP|XPU|NPU|MPS backend) out of memory"),
    Rule("gpu",  "torch, CuPy",  r"^(torch|cupy)\.[\w.]*OutOfMemoryError\b"),
    Rule("gpu",  "CUDA runtime", r"(?i)\b(CUDA|HIP)( driver| runtime)? error:? ?(\(2\)|2)? ?[:(]? ?out of memory"),
    Rule("gpu",  "CUDA runtime", r"cudaErrorMemoryAllocation|hipErrorOutOfMemory|cudaMalloc\w* failed.*out of memory"),
    Rule("gpu",  "CUDA driver",  r"CUDA_ERROR_OUT_OF_MEMORY|cuMemAlloc\w* failed: out of memory"),
    Rule("gpu",  "Triton",       r"Triton Error \[(CUDA|HIP)\]: .*out of memory"),
    Rule("gpu",  "cuBLAS & co.", r"\b(CU|HIP)[A-Z]+_(STATUS_)?(ALLOC|ALLOCATION|\w*DEVICE_ALLOCATION)_FAILED"),
    Rule("gpu",  "NCCL",         r"Cuda failure (2 )?'out of memory'|Failed to CUDA c?[am]lloc"),
    Rule("gpu",  "JAX",          r"(RESOURCE_EXHAUSTED|Resource exhausted): .*(?i:out of memory|failed to alloc)"),
    Rule("gpu",  "TensorFlow",   r"OOM when allocating tensor|Dst tensor is not initialized"),
    Rule("gpu",  "TensorFlow",   r"ResourceExhaustedError: (?s:.*)(failed to allocate memory|Out of memory while)"),
    Rule("gpu",  "CuPy",         r"Out of memory allocating [\d,]+ bytes \(allocated so far"),
    Rule("gpu",  "RMM, XGBoost", r"std::bad_alloc: (out_of_memory|CUDA error)"),
    Rule("gpu",  "ONNX Runtime", r"BFCArena::.*Failed to allocate memory for requested buffer"),
    Rule("gpu",  "CTranslate2",  r"CUDA failed with error out of memory"),
    Rule("gpu",  "faiss",        r"cudaMalloc (error|\d+ bytes.*\(error 2) out of memory"),
    Rule("gpu",  "LightGBM",     r"\[CUDA\] out of memory"),
    Rule("gpu",  "bitsandbytes", r"^Error out of memory at line \d+"),
    Rule("gpu",  "Paddle",       r"Out of memory error on GPU"),
    Rule("gpu",  "CatBoost",     r"Out of memory\. Requested [\d.]+ MB"),
    Rule("gpu",  "vLLM",         r"No available memory for the cache blocks"),
    Rule("gpu",  "vLLM",         r"Free memory on device .* is less than desired GPU memory utilization"),
    Rule("gpu",  "vLLM",         r"larger than the (available|maximum number of tokens .* in) KV cache"),
    Rule("gpu",  "llama.cpp",    r"(failed|unable) to allocate CUDA\d+ buffer"),
    # These errors mean that the GPU is too small. `device_map="auto"` moves the layers that do not fit to the CPU or
    # the disk, and a quantized model cannot use them there.
    Rule("gpu",  "transformers", r"Some modules are dispatched on the CPU or the disk|Found modules on cpu/disk"),
    Rule("gpu",  "transformers", r"with a device_map that contains a (CPU or disk|cpu/disk) device"),
    Rule("gpu",  "transformers", r"The current `device_map` had weights offloaded to the disk"),
    Rule("gpu",  "accelerate",   r"loaded in 8-bit( or 4-bit)? precision with CPU or disk offload"),
    Rule("gpu",  "accelerate",   r"trying to offload the whole model to the disk|We need an `offload_dir` to dispatch"),
    Rule("gpu",  "accelerate",   r"No executable batch size found, reached zero"),

    # These rules come last, since a GPU library's OOM can contain the same words, such as `std::bad_alloc`, and must
    # match its own rule first.
    Rule("host", "Python",       r"^([\w.]*\.)?(_Array|Arrow)?MemoryError\b"),
    Rule("host", "C++",          r"std::bad_alloc"),
    Rule("host", "libc",         r"Cannot allocate memory(?! in static TLS)"),
    Rule("host", "pandas",       r"C error: out of memory"),
    Rule("host", "OpenCV",       r"\(-4:Insufficient memory\)"),
    Rule("host", "Rust",         r"^memory allocation of \d+ bytes failed"),
    Rule("host", "Java",         r"java\.lang\.OutOfMemoryError"),
]
# fmt: on

# Errors that can mean either an OOM or a bug. They count as an OOM if the GPU was at least `FULL_GPU` full.
ON_A_FULL_GPU = re.compile(
    r"CUDNN_STATUS_(NOT_SUPPORTED|INTERNAL_ERROR|NOT_INITIALIZED)|CUBLAS_STATUS_NOT_INITIALIZED"
    r"|CUSOLVER_STATUS_INTERNAL_ERROR|CUFFT_INTERNAL_ERROR|unable to find an engine"
    r"|Unable to find a valid cuDNN algorithm|Could not create cudnn handle"
    r"|DNN library (initialization failed|is not found)|Failed to (get|determine best cudnn) convolution algorithm"
    r"|(?i:blas \w+ launch failed|failed to create cublas handle)"
    r"|Failed to initialize BLAS support|without BLAS support|cuSolver (internal error|has not been initialized)"
    r"|Unable to initialize backend '(cuda|gpu)'"
)
FULL_GPU = 0.9

_COMPILED = [(rule.kind, re.compile(rule.pattern, re.MULTILINE)) for rule in RULES]


def find_oom(text: str) -> tuple[OomKind, str] | None:
    """Returns the kind of memory that `text` says ran out, and the line that says so."""
    for kind, pattern in _COMPILED:
        if match := pattern.search(text):
            return kind, line_at(text, match.end() - 1)
    return None


def line_at(text: str, position: int) -> str:
    """Returns the line of a text that holds the character at this position."""
    return text[text.rfind("\n", 0, position) + 1 :].partition("\n")[0].strip()
