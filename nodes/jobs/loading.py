"""Gives each rank its own copy of the job's `main`, so that packed ranks share no more than separate ones."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import sys
import types
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any

from fabriclab.nodes.jobs import collective, flows
from fabriclab.nodes.jobs.spec import CollectiveProgram, FileProgram, FlowsProgram, Program
from fabriclab.nodes.program.xpu import Xpu

Main = Callable[[Xpu], Coroutine[Any, Any, Any]]

_copies = itertools.count()


@contextlib.contextmanager
def loaded_main(program: Program) -> Iterator[Main]:
    if isinstance(program, CollectiveProgram):
        yield partial(collective.main, program)
    elif isinstance(program, FlowsProgram):
        yield partial(flows.main, program)
    elif isinstance(program, FileProgram):
        with _module_from(program) as module:
            yield module.main
    else:
        yield pickle.loads(program.pickled)


@contextlib.contextmanager
def _module_from(file: FileProgram) -> Iterator[types.ModuleType]:
    module = types.ModuleType(f"_fabriclab_program_{next(_copies)}")
    module.__file__ = file.path
    # dataclasses and pickle look a class's module up by name.
    sys.modules[module.__name__] = module
    try:
        exec(compile(file.source, file.path, "exec", dont_inherit=True), module.__dict__)
        yield module
    finally:
        sys.modules.pop(module.__name__, None)
