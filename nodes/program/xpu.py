"""The object that a program's `main` is given."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from fabriclab.core import values
from fabriclab.core.management import Regrouped
from fabriclab.core.streams import generator
from fabriclab.nodes.jobs.spec import Job
from fabriclab.nodes.program.group import WHOLE_JOB, Group, key_after
from fabriclab.nodes.program.sources import Modules
from fabriclab.nodes.xpu.services import Services


class Xpu(Group):
    """One rank's view of the job. As a group, it holds all the ranks."""

    params: dict[str, Any]
    # True on a spare that `shrink(replace=True)` has started in a dead rank's place.
    joined: bool

    def __init__(self, services: Services, modules: Modules, job: Job, joining: Regrouped | None) -> None:
        if joining:
            super().__init__(services, modules, key_after(joining), joining.members, WHOLE_JOB)
        else:
            super().__init__(services, modules, WHOLE_JOB, range(job.ranks))
        self.joined = joining is not None
        self.params = values.unpack(job.params)
        self._seed = services.context.fabric.seed

    @cached_property
    def rng(self) -> np.random.Generator:
        """This rank's random numbers, from the run's seed."""
        return generator(self._seed, "rank", self._services.waits.rank_of(self._services.context.address))

    @property
    def now(self) -> float:
        """Virtual seconds since the job started."""
        return self._services.loop.time()

    def step(self) -> None:
        """Marks the end of a step."""
        self._services.steps.end()
