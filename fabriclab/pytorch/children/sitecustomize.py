"""Refuses the ways in which PyTorch could communicate without the fabric.

A rank imports this file to close them in its own process. Each Python that the rank starts runs it as
`sitecustomize`. That may be a Python without fabriclab, so the file uses only the standard library.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

# Names the file in which a refusal is noted. The rank fails for it, even if the error is lost or caught.
REFUSALS = "_FABRICLAB_REFUSALS"
IN_A_CHILD = (
    "a process that the script started makes a process group, which would not use the fabric; "
    "let fabriclab start the ranks with --nproc-per-node, and read RANK and WORLD_SIZE in the script"
)
_BACKENDS = "Gloo", "NCCL", "MPI", "UCC", "XCCL"


def refuse(problem: str) -> NoReturn:
    path = Path(os.environ.get(REFUSALS, ""))
    if path.is_file():
        with path.open("a") as file:
            file.write(f"{problem}\n")
    raise RuntimeError(problem)


def refuse_other_transports(torch: Any) -> None:
    """The classes themselves are changed, since PyTorch has each under several names."""
    for backend in _BACKENDS:
        if kind := getattr(torch._C._distributed_c10d, f"ProcessGroup{backend}", None):
            kind.__init__ = kind.create = _refusing(
                f"the script builds a ProcessGroup{backend} itself, which would not use the fabric; "
                "make the group with init_process_group or new_group"
            )
    if rpc := getattr(torch._C, "_distributed_rpc", None):
        no_rpc = _refusing(
            "torch.distributed.rpc would not use the fabric; use send and recv, or collectives"
        )
        sys.modules["torch.distributed.rpc"].init_rpc = no_rpc  # type: ignore[attr-defined]
        if hasattr(rpc, "TensorPipeAgent"):
            rpc.TensorPipeAgent.__init__ = no_rpc


def _refusing(problem: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(problem)


class _AfterImportOfTorch:
    """A finder on `sys.meta_path`. Most children never import PyTorch, and should not pay for it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_close(torch: Any) -> None:
            execute(torch)
            if torch.distributed.is_available():
                refuse_other_transports(torch)
                c10d = torch.distributed.distributed_c10d
                c10d.init_process_group = torch.distributed.init_process_group = _refusing(IN_A_CHILD)

        spec.loader.exec_module = execute_and_close  # type: ignore[assignment, method-assign]
        return spec


def _run_the_one_that_we_hide() -> None:
    """Debian's Python, for one, has a `sitecustomize` of its own."""
    others = [folder for folder in sys.path if not Path(folder).match("fabriclab/pytorch/children")]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        module = importlib.util.module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterImportOfTorch())
    _run_the_one_that_we_hide()
