"""What a job comes to while some parts are broken: which of its xPUs are cut off, or else a step's time."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling
from fabriclab.model.channels import channels_of
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job_options import JobOptions
from fabriclab.model.reach import Reach
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.experiments.availability.parts import (
    Part,
    PartKind,
    devices_lost_with,
    xpus_lost_with,
)
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.jobs.build import build_job, build_job_set
from fabriclab.orchestrator.manager.spares import SpareChoice
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.topology.loading.load import Topology, changed_topology

# By rank, the xPU that it is on.
Placement = tuple[int, ...]


class State(NamedTuple):
    # Those of the job's xPUs that are dead, or have no way to the rest. With any, the job cannot run.
    cut_off: frozenset[int]
    # In picoseconds. It is None if any xPU is cut off.
    step: int | None


class StateTimer:
    """One job on one topology. Keep it for all seeds, since it remembers every state that it has timed."""

    def __init__(self, topology: Topology, options: JobOptions, spell: Spelling, *, seed: int = 0) -> None:
        """`options` are the job's, with `spares` or `spare_servers`. `seed` is that of hashes and routing.

        It raises `ConfigError` for a job that `flow` cannot run, a job file, or a topology with faults.
        """
        if options.get("job") is not None:
            raise ConfigError(f"{spell('job')}: availability is that of one job; give it by its flags")
        if topology.faults:
            origin = topology.layers.document.origin(("faults", 0))
            raise ConfigError(
                f"{origin}: availability draws its own failures; leave the faults out, "
                "and put a link that is always slow under overrides"
            )
        self.topology = topology
        self.options = options
        self.seed = seed
        self._spell = spell
        job_set = build_job_set(options, topology, spell, fidelity=Fidelity.FLOW)
        Run(topology, job_set, RunOptions(seed=seed), spell)
        self.job = job_set.jobs[0]
        # Where the job is while nothing has failed, and the xPUs that it holds in reserve.
        self.home: Placement = tuple(self.job.members)
        self.spares = tuple(self.job.xpus[self.job.ranks :])
        self._steps: dict[object, int] = {}

    @property
    def states_timed(self) -> int:
        """How many states have been run at `flow` so far."""
        return len(self._steps)

    @property
    def healthy_step(self) -> int:
        """In picoseconds."""
        return self._step(frozenset(), self.home)

    def state(self, failed: Collection[Part], placement: Placement) -> State:
        """The job on these xPUs, once the managers have routed round the failed parts."""
        cut_off = self.unusable(failed).intersection(placement)
        return State(cut_off, None if cut_off else self._step(frozenset(failed), placement))

    def place(self, failed: Collection[Part]) -> Placement | None:
        """Where the job starts or restarts while these parts are broken. None if there are too few spares.

        Each rank is on its own xPU if that is usable. The others are on the spares that the manager chooses.
        """
        unusable = self.unusable(failed)
        lost = [xpu for xpu in self.home if xpu in unusable]
        spares = [xpu for xpu in self.spares if xpu not in unusable]
        if len(lost) > len(spares):
            return None
        choice = SpareChoice(self.topology.wiring, spares, lambda _: False)
        spare_for = choice.replace(lost, staying=[xpu for xpu in self.home if xpu not in unusable])
        return tuple(spare_for.get(xpu, xpu) for xpu in self.home)

    def unusable(self, failed: Collection[Part]) -> frozenset[int]:
        """Those of the job's xPUs and spares that are dead or cut off."""
        wiring = self.topology.wiring
        dead = xpus_lost_with(wiring, failed)
        addresses = wiring.addresses_of(each for part in failed for each in devices_lost_with(wiring, part))
        cables = [part.number for part in failed if part.kind is PartKind.CABLE]
        cables += [cable for address in addresses for cable in wiring.cables_at(address)]
        reach = Reach(
            wiring, [channels_of(each)[0] for each in cables], list(filter(wiring.is_nic, addresses))
        )
        islands: list[list[int]] = [[]]
        for xpu in self.job.xpus:
            if xpu not in dead:
                own = next((each for each in islands[1:] if reach.joins(each[0], xpu)), None)
                own.append(xpu) if own else islands.append([xpu])
        return frozenset(self.job.xpus).difference(max(islands, key=len))

    def _step(self, failed: frozenset[Part], placement: Sequence[int]) -> int:
        if (failed, placement) not in self._steps:
            faults = [Document.of(part.as_fault(), "fault") for part in sorted(failed)]
            topology = changed_topology(self.topology, faults=faults)
            job = build_job(
                topology, self.options, list(placement), 0, self._spell, Fidelity.FLOW, may_be_endless=False
            )
            run = Run(
                topology, JobSet([job], fidelity=Fidelity.FLOW), RunOptions(seed=self.seed), self._spell
            )
            self._steps[failed, placement] = round(run.execute().result["time_us"] * 1e6)
        return self._steps[failed, placement]
