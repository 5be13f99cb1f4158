"""Gives each rank its own copy of the job's `main`, so that packed ranks share no more than separate ones."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fabriclab.model.job import (
    CollectiveProgram,
    FileProgram,
    FlowsProgram,
    PairProgram,
    Program,
    ScriptProgram,
    SharedProgram,
    WorkloadProgram,
)
from fabriclab.nodes.program.functions import load_function
from fabriclab.nodes.program.sources import Modules
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.script import elastic
from fabriclab.nodes.workloads import collective, flows, point_to_point
from fabriclab.nodes.workloads import synthetic as workloads

Main = Callable[[Xpu], Coroutine[Any, Any, Any]]


def load_main(program: Program, modules: Modules) -> Main:
    if isinstance(program, CollectiveProgram):
        return partial(collective.main, program)
    if isinstance(program, FlowsProgram):
        return partial(flows.main, program)
    if isinstance(program, WorkloadProgram):
        return partial(workloads.main, program)
    if isinstance(program, PairProgram):
        return partial(point_to_point.main, program)
    if isinstance(program, ScriptProgram):
        return partial(elastic.main, program)
    assert not isinstance(program, SharedProgram)
    main: Main = (
        modules.load(program).main
        if isinstance(program, FileProgram)
        else load_function(program.pickled, modules)
    )
    return main
