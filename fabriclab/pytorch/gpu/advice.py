"""What to tell a script that has failed for want of a real GPU. It does not import PyTorch."""

from __future__ import annotations

import linecache
import re
import sys

_OWN_OPERATORS = "use PyTorch's own operators in its place"
_OWN_ATTENTION = "use torch.nn.functional.scaled_dot_product_attention in its place"
# These packages consist of CUDA kernels. Each has its remedy.
KERNEL_PACKAGES = {
    "triton": f"install it if the script launches none of its kernels, or else {_OWN_OPERATORS}",
    "flash_attn": _OWN_ATTENTION,
    "flash_attn_interface": _OWN_ATTENTION,
    "flashinfer": _OWN_ATTENTION,
    "xformers": _OWN_ATTENTION,
    "apex": "use torch.amp, torch.nn.LayerNorm and the fused optimisers of torch.optim in its place",
    "transformer_engine": "use the layers of torch.nn in its place",
    "liger_kernel": _OWN_OPERATORS,
    "deep_ep": "use torch.distributed.all_to_all_single in its place",
    "deep_gemm": _OWN_OPERATORS,
    "cupy": "use numpy in its place",
    "pycuda": _OWN_OPERATORS,
}

_WITHOUT_THE_FLAG = (
    "fabriclab runs ranks on the CPU, and an xPU is not a CUDA device; "
    "add --as-gpu (as_gpu: true in a file) to run a script that was written for GPUs"
)
_PERHAPS_THE_FLAG = "the script was shown no GPU; if it needs one, add --as-gpu (as_gpu: true in a file)"
_IN_A_CHILD = (
    "--as-gpu shows GPUs only to the ranks that fabriclab starts; "
    "let it start them with --nproc-per-node, and read RANK and WORLD_SIZE in the script"
)
_NOT_PROVIDED = "this part of CUDA needs a real GPU, and --as-gpu does not stand in for it; leave it out"
_GPU_IN_MESSAGE = re.compile(r"(?i:cuda|nvidia|nccl|\baccelerator\b)|\b(?i:gpus?)\b")
_GPU_IN_CODE = re.compile(r"\.cuda|torch\.accelerator|NCCL")
_GPU_IN_SCRIPT = re.compile(r"torch\.cuda|torch\.accelerator|[\"'](cuda|nccl)")
_REAL_CUDA = re.compile(
    r"not compiled with CUDA|_cuda_\w+|dummy base class|'CUDA' backend|support for cuda|SymmetricMemory"
    r"|Cannot access accelerator"
)


def no_kernel(what: str, remedy: str = _OWN_OPERATORS) -> str:
    return f"{what} needs a real GPU, and --as-gpu computes on the CPU; {remedy}"


def no_package(name: str) -> str:
    return no_kernel(f"the package {name}", KERNEL_PACKAGES[name])


def advice_for(error: BaseException, last_line: str, *, as_gpu: bool) -> str | None:
    """`last_line` is the line of code that raised the error."""
    message = str(error)
    if not as_gpu:
        return None if hasattr(error, "failed_call") else _advice_without_the_flag(error, last_line)
    if isinstance(error, ModuleNotFoundError) and error.name in KERNEL_PACKAGES:
        return no_package(error.name)
    if not _REAL_CUDA.search(message):
        return None
    return _IN_A_CHILD if type(error).__name__ == "ProcessRaisedException" else _NOT_PROVIDED


def _advice_without_the_flag(error: BaseException, last_line: str) -> str | None:
    message = str(error)
    if _GPU_IN_MESSAGE.search(message) or _REAL_CUDA.search(message) or _GPU_IN_CODE.search(last_line):
        return _WITHOUT_THE_FLAG
    # A script that finds no GPU gives up, divides by their number, or uses None as its accelerator.
    may_follow = isinstance(error, SystemExit | ZeroDivisionError) or "NoneType" in message
    return _PERHAPS_THE_FLAG if may_follow and _script_names_gpus() else None


def note_early_exit() -> None:
    """Many scripts count their GPUs first, and exit with 0 if there are too few."""
    if _script_names_gpus():
        sys.stderr.write(f"note: {_PERHAPS_THE_FLAG}\n")


def _script_names_gpus() -> bool:
    path = getattr(sys.modules["__main__"], "__file__", None) or ""
    return any(map(_GPU_IN_SCRIPT.search, linecache.getlines(path)))
