"""Refuses by name the code that only a real GPU can run."""

from __future__ import annotations

import os
import re
from typing import Any, NoReturn

import torch

from fabriclab.pytorch.gpu.advice import KERNEL_PACKAGES, no_kernel, no_package
from fabriclab.pytorch.gpu.imports import on_import, refuse_import
from fabriclab.pytorch.gpu.views import Function, translate_arguments

_NO_CPU_KERNEL = re.compile(r"Could not run '(.+?)' with arguments from the 'CPU' backend")


def refuse_kernels() -> None:
    for name in KERNEL_PACKAGES.keys() - {"triton"}:
        refuse_import(name, no_package(name))
    # Libraries import Triton and define kernels that they may never launch.
    on_import("triton.runtime.jit", _refuse_launches)
    on_import("triton.runtime.autotuner", _refuse_tuning)
    on_import("torch.utils.cpp_extension", _refuse_cuda_sources)
    for name in ("graph", "make_graphed_callables", "graph_pool_handle"):
        refusal = _refusing_graph(name)
        setattr(torch.cuda, name, refusal)
        setattr(torch.cuda.graphs, name, refusal)
    torch.cuda.CUDAGraph.__new__ = _refusing_graph("CUDAGraph")
    torch.cuda._compile_kernel = lambda kernel_source, kernel_name, *_, **__: _refuse(
        f"the CUDA kernel {kernel_name}"
    )
    torch.cuda.jiterator._JittedFunction.__call__ = lambda function, *_, **__: _refuse(
        f"the jiterator kernel {function.kernel_name}"
    )


def refuse_if_only_for_cuda(error: NotImplementedError) -> None:
    found = _NO_CPU_KERNEL.match(str(error))
    if found and torch._C._dispatch_has_kernel(found[1]):
        remedy = "register a kernel for the CPU too, or use an operator that has one"
        raise NotImplementedError(no_kernel(f"the operator {found[1]}", remedy)) from None


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(no_kernel(what))


def _refusing_graph(name: str) -> Function:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        remedy = "run the step itself, without capturing it"
        raise NotImplementedError(no_kernel(f"a CUDA graph (torch.cuda.{name})", remedy))

    return refuse


def _refuse_launch(kernel: Any, *_: Any, **__: Any) -> NoReturn:
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    _refuse(f"the Triton kernel {kernel.__name__}")


def _refuse_launches(jit: Any) -> None:
    jit.JITFunction.run = _refuse_launch


def _refuse_tuning(autotuner: Any) -> None:
    autotuner.Autotuner.run = _refuse_launch


def _refuse_cuda_sources(cpp_extension: Any) -> None:
    def check(given: dict[str, Any]) -> None:
        sources = given.get("sources", [])
        paths = [sources] if isinstance(sources, str | os.PathLike) else sources
        has_cuda_file = any(str(path).endswith((".cu", ".cuh")) for path in paths)
        if has_cuda_file or given.get("cuda_sources") or given["with_cuda"]:
            _refuse(f"the CUDA extension {given['name']}")

    translate_arguments(cpp_extension, "load", check)
    translate_arguments(cpp_extension, "load_inline", check)
