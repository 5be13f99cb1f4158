"""The object that a program's `main` is given."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fabriclab.core.rng import generator, stable_hash
from fabriclab.model.management import Regrouped
from fabriclab.model.tenancy import NO_KEY
from fabriclab.nodes.program.group import Group, key_after
from fabriclab.nodes.program.sources import Modules
from fabriclab.nodes.services.services import Services
from fabriclab.numerics import values


class Xpu(Group):
    """One rank's view of the job. As a group, it holds all the ranks."""

    params: dict[str, Any]
    # True on a spare that `shrink(replace=True)` has started in a dead rank's place.
    joined: bool

    def __init__(
        self,
        services: Services,
        modules: Modules,
        *,
        job_name: str,
        members: Sequence[int],
        params: bytes,
        joining: Regrouped | None,
    ) -> None:
        """`joining` is the shrink that takes this xPU in, if it is a spare."""
        # The key of the group of all a job's ranks is the job's partition key.
        key = services.partition_key
        seed = services.context.fabric.seed
        if joining:
            super().__init__(services, modules, key_after(joining), joining.members, lineage=key)
        else:
            super().__init__(services, modules, key, members)
        self.joined = joining is not None
        self.params = values.unpack(params)
        # Jobs that share a fabric differ in their data, so that a mix-up between them would show.
        self._seed = seed if key == NO_KEY else stable_hash(seed, "job", job_name)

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
