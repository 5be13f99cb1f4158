"""The object that a program's `main` is given."""

from __future__ import annotations

import asyncio
from functools import cached_property
from typing import Any

import numpy as np

from fabriclab.core import values
from fabriclab.core.errors import ConfigError
from fabriclab.core.streams import generator
from fabriclab.core.units import SECOND, parse_time
from fabriclab.nodes.jobs.spec import Job
from fabriclab.nodes.program.group import Group
from fabriclab.nodes.program.sources import Modules
from fabriclab.nodes.xpu.services import Services


class Xpu(Group):
    """One rank's view of the job. As a group, it holds all the ranks."""

    params: dict[str, Any]

    def __init__(self, services: Services, modules: Modules, job: Job) -> None:
        super().__init__(services, modules, 0, range(job.ranks))
        self.params = values.unpack(job.params)
        self._seed = services.context.fabric.seed

    @cached_property
    def rng(self) -> np.random.Generator:
        """This rank's random numbers, from the run's seed."""
        return generator(self._seed, "rank", self.rank)

    @property
    def now(self) -> float:
        """Virtual seconds since the job started."""
        return self._services.loop.time()

    async def compute(self, duration: str) -> None:
        """Lets virtual time pass, as if computing: `await xpu.compute("5us")`."""
        if duration and isinstance(duration, int | float):
            raise ConfigError(
                f"compute takes a time with its unit, as in '5us' or '{duration}s', not {duration}"
            )
        await asyncio.sleep(parse_time(duration) / SECOND)

    def step(self) -> None:
        """Marks the end of a step."""
        self._services.end_step()
