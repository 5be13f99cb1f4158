"""The jobs whose `main` the user wrote: in a file, or as a function in Python.

The orchestrator reads and checks them, in `orchestrator/jobs/programs.py`.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fabriclab.model.job import SourceFile
from fabriclab.nodes.job_kinds.base import Main, Program
from fabriclab.nodes.job_kinds.memory import MemoryNeeds
from fabriclab.nodes.job_kinds.reader import AlgorithmFinder
from fabriclab.nodes.program.functions import load_function
from fabriclab.nodes.program.sources import Modules


class UserProgram(Program, frozen=True):
    """Only the code itself knows what it will send, so nothing is estimated for it."""

    @property
    def runs_user_code(self) -> bool:
        return True

    @property
    def marks_own_steps(self) -> bool:
        return True

    def proof(self) -> str:
        return "every rank returned"

    def payload_per_rank(self, ranks: int) -> None:
        return None

    def memory(self, ranks: int, algorithms: AlgorithmFinder) -> MemoryNeeds:
        return MemoryNeeds()


class FileProgram(UserProgram, frozen=True):
    file: SourceFile

    @property
    def source_file(self) -> SourceFile:
        return self.file

    def options(self) -> dict[str, Any]:
        return {"program": self.file}

    def describe(self) -> str:
        return Path(self.file.path).name

    def load_main(self, modules: Modules) -> Main:
        main: Main = modules.load(self.file).main
        return main


class FunctionProgram(UserProgram, frozen=True):
    name: str
    pickled: bytes

    def options(self) -> dict[str, Any]:
        return {"program": self}

    def describe(self) -> str:
        return "a program"

    def slow_imports(self) -> list[str]:
        return [name for name in ("cloudpickle", "ml_dtypes") if name.encode() in self.pickled]

    def load_main(self, modules: Modules) -> Main:
        main: Main = load_function(self.pickled, modules)
        return main
