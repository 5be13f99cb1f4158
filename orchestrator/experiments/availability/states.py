"""What a job comes to while some parts are broken: which of its xPUs are cut off, or else a step's time.

damage     the cables that are out, and the xPUs that can still reach each other
steady     runs the job at `flow` in one state
symmetry   which states are equal, given the `roles` of the ranks
troubles   splits a state that is too rare to be worth timing whole
"""

from __future__ import annotations

import functools
import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from fabriclab.core.errors import ConfigError, PeerUnreachable
from fabriclab.core.parsing import Spelling
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job_options import JobOptions
from fabriclab.model.nccl import Library
from fabriclab.nodes.job import Job
from fabriclab.nodes.job_kinds.base import SteppedProgram
from fabriclab.orchestrator.experiments.availability.damage import Damage, Intact
from fabriclab.orchestrator.experiments.availability.parts import Part, PartKind, xpus_lost_with
from fabriclab.orchestrator.experiments.availability.roles import roles_of
from fabriclab.orchestrator.experiments.availability.steady import SteadyFabric
from fabriclab.orchestrator.experiments.availability.symmetry import Symmetry
from fabriclab.orchestrator.experiments.availability.troubles import Family, Splitter, Trouble
from fabriclab.orchestrator.jobs.build import build_job, build_job_set
from fabriclab.orchestrator.manager.spares import SpareChoice
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.topology.loading.load import Topology

# By rank, the xPU that it is on.
Placement = tuple[int, ...]

# A state is timed whole if it has no more troubles than this, and the fabric no more xPUs than that.
_MOST_TROUBLES_WHOLE = 3
_MOST_XPUS_WHOLE = 2048
# Where algorithms are chosen by estimates, each placement needs its own, and so costs ten times as much.
_MOST_XPUS_WHOLE_WITH_ESTIMATES = 512
# A trouble that lengthens the step by less than this share is not timed together with worse ones.
_SLIGHT = 0.01
# Where the states of a kind differ much, this many are timed. They do under ECMP, by which flows collide,
# unless the fabric is so large that some always do. They do with trees, whose roots send least, unless nearly
# all ranks are far from a root. Where no state is timed whole, so do those with ranks on single spares.
_SAMPLES = 8
# A tiny fabric's states are cheap, so enough of each kind are timed that each xPU's failure has its own time.
_MOST_XPUS_TINY = 64
# A timeline asks several things about one set of failures before it goes on to the next.
_STATES_KEPT = 256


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
        # How many states were put together from their troubles.
        self.states_split = 0
        self._home = np.array(self.home)
        self._intact = Intact(topology)
        self._fabric = SteadyFabric(topology, job_set, seed)
        self._roles = roles_of(topology, self.job)
        self._symmetry = Symmetry(topology, self._roles, self._home)
        self._splitter = Splitter(topology.wiring, self.home, self.unusable)
        self._is_small = topology.wiring.xpus <= _MOST_XPUS_WHOLE
        is_prescribed = (
            options.get("algo") or topology.keys.library is Library.NCCL or topology.wiring.has_relays
        )
        most_xpus = _MOST_XPUS_WHOLE if is_prescribed else _MOST_XPUS_WHOLE_WITH_ESTIMATES
        self._times_whole = topology.wiring.xpus <= most_xpus
        # By what equal states have in common, the steps of those that were timed, by their checksums.
        self._steps: dict[Hashable, dict[int, int]] = defaultdict(dict)
        # Likewise, the steps that were given out for moved servers, so that each placement keeps its own.
        self._answers: dict[Hashable, dict[int, int]] = defaultdict(dict)
        self._unusable = functools.lru_cache(_STATES_KEPT)(self._find_unusable)
        self._moves_of = functools.lru_cache(_STATES_KEPT)(self._find_moves)
        self._key_of = functools.lru_cache(_STATES_KEPT)(self._find_key)

    @property
    def states_timed(self) -> int:
        """How many states have been run at `flow` so far."""
        return sum(map(len, self._steps.values()))

    @property
    def healthy_step(self) -> int:
        """In picoseconds."""
        return self._shared_step(frozenset(), {})

    def state(self, failed: Collection[Part], placement: Placement) -> State:
        """The job on these xPUs, once the managers have routed round the failed parts.

        The first states of each kind stand for the later ones, so the order of the questions is part of the
        answer where paths are hashed. Ask in the same order to get the same times.
        """
        failed = frozenset(failed)
        if (unusable := self.unusable(failed)) and (cut_off := unusable.intersection(placement)):
            return State(cut_off, None)
        moves = self._moves_of(placement)
        troubles = self._splitter.split(failed, moves)
        if len(troubles) <= _MOST_TROUBLES_WHOLE and self._times_whole:
            return State(frozenset(), self._shared_step(self._felt(failed, placement), moves))
        self.states_split += len(troubles) > 1
        return State(frozenset(), self._step_of_worst(troubles))

    def exact_step(self, failed: Collection[Part], placement: Placement) -> int:
        """Times this very state, with no use of symmetry. None of its xPUs may be cut off."""
        job = self.job_on(placement)
        try:
            time = self._fabric.time_of(job, Damage(self._intact, failed))
        except PeerUnreachable as error:
            names = ", ".join(part.name for part in sorted(failed))
            raise PeerUnreachable(f"the job cannot be timed without {names}: {error}", []) from None
        return time // (job.program.iters if isinstance(job.program, SteppedProgram) else 1)

    def job_on(self, placement: Placement) -> Job:
        """It is built anew, since the algorithm that suits it depends on where its ranks are."""
        if placement == self.home:
            return self.job
        xpus = list(placement)
        return build_job(
            self.topology, self.options, xpus, 0, self._spell, Fidelity.FLOW, may_be_endless=False
        )

    # Where the job can be.

    def unusable(self, failed: Collection[Part]) -> frozenset[int]:
        """Those of the job's xPUs and spares that are dead or cut off."""
        return self._unusable(frozenset(failed))

    def _find_unusable(self, failed: frozenset[Part]) -> frozenset[int]:
        return Damage(self._intact, failed).unusable(self.job.xpus)

    def place(self, failed: Collection[Part]) -> Placement | None:
        """Where the job starts or restarts while these parts are broken. None if there are too few spares.

        Each rank is on its own xPU if that is usable. The others are on the spares that the manager chooses.
        While there are enough whole spare servers, a server that has lost any rank is left by all of them.
        """
        wiring = self.topology.wiring
        unusable = self.unusable(failed)
        lost = unusable.intersection(self.home)
        spares = [xpu for xpu in self.spares if xpu not in unusable]
        if len(lost) > len(spares):
            return None
        if not lost:
            return self.home
        lost = self._with_their_servers(lost, spares)
        choice = SpareChoice(wiring, spares, self.with_bad_cables(failed).__contains__)
        spare_for = choice.replace(sorted(lost), staying=[xpu for xpu in self.home if xpu not in lost])
        return tuple(spare_for.get(xpu, xpu) for xpu in self.home)

    def _with_their_servers(self, lost: frozenset[int], spares: list[int]) -> frozenset[int]:
        """These xPUs and the rest of the job's in their servers, if whole spare servers can take them all."""
        wiring = self.topology.wiring
        if not wiring.server_of:
            return lost
        members = wiring.xpus_by_server
        leaving = [members[server] for server in {wiring.server_of[xpu] for xpu in lost}]
        size = max(map(len, leaving))
        free = set(spares)
        whole = [xpus for xpus in members if len(xpus) >= size and free.issuperset(xpus)]
        if len(whole) < len(leaving):
            return lost
        return frozenset(xpu for xpus in leaving for xpu in xpus).intersection(self.home)

    def with_bad_cables(self, failed: Collection[Part]) -> set[int]:
        """The xPUs that have lost a cable of one of their NICs."""
        wiring = self.topology.wiring
        return {wiring.xpu_of(each) for each in Damage(self._intact, failed).touched if wiring.is_nic(each)}

    def _find_moves(self, placement: Placement) -> dict[int, int]:
        return {rank: placement[rank] for rank in np.flatnonzero(self._home != placement).tolist()}

    def _placement_after(self, moves: Mapping[int, int]) -> Placement:
        return tuple(moves.get(rank, xpu) for rank, xpu in enumerate(self.home))

    # Whole states.

    def _felt(self, failed: frozenset[Part], placement: Placement) -> frozenset[Part]:
        """A dead xPU that has no rank is missed only as a relay, which it is only for its own domain.

        Leaving it out makes more states equal, and lets them keep the paths of the healthy fabric.
        """
        wiring = self.topology.wiring
        hosts = [part for part in failed if part.kind in (PartKind.XPU, PartKind.SERVER)]
        if not hosts or (wiring.has_relays and not wiring.has_two_networks):
            return failed
        in_use = {wiring.domain_of[xpu] for xpu in placement}
        idle = [
            part
            for part in hosts
            if in_use.isdisjoint(wiring.domain_of[xpu] for xpu in xpus_lost_with(wiring, [part]))
        ]
        return failed.difference(idle)

    def _find_key(self, failed: frozenset[Part], moves: tuple[tuple[int, int], ...]) -> Hashable:
        return self._symmetry.key_of(failed, dict(moves))

    def _shared_step(
        self, failed: frozenset[Part], moves: Mapping[int, int], key: Hashable = None, *, varies: bool = False
    ) -> int:
        """That of a state with this key, which by default is one that is equal by symmetry.

        `varies` says that states with this key may differ much.
        """
        is_uneven = self._fabric.is_hashed or self._fabric.has_run_trees
        samples = _SAMPLES if varies or (self._is_small and is_uneven) else 1
        if is_uneven and self.topology.wiring.xpus <= _MOST_XPUS_TINY:
            samples = _MOST_XPUS_TINY
        steps = self._steps[self._key_of(failed, tuple(moves.items())) if key is None else key]
        checksum = zlib.crc32(repr((sorted(failed), sorted(moves.items()))).encode())
        if checksum not in steps and len(steps) < samples:
            steps[checksum] = self.exact_step(failed, self._placement_after(moves))
        return steps.get(checksum, [*steps.values()][checksum % len(steps)])

    # States that are split.

    def _step_of_worst(self, troubles: list[Trouble]) -> int:
        """Each is timed alone, and then the worst of each family together."""
        healthy = self.healthy_step
        longest = healthy
        moved = [each for each in troubles if each.family is Family.MOVED_SERVER]
        if moved and not self._is_small and (self._fabric.is_hashed or self._fabric.is_pinned):
            longest = max(longest, self._step_of_moved_servers(moved))
            troubles = [each for each in troubles if each.family is not Family.MOVED_SERVER]
        worst: dict[Family, tuple[int, Hashable, Trouble]] = {}
        for trouble in troubles:
            key = self._key_of_trouble(trouble)
            varies = trouble.is_scattered and not self._times_whole
            step = self._shared_step(trouble.failed, trouble.moves, key, varies=varies)
            longest = max(longest, step)
            is_worst = trouble.family not in worst or step > worst[trouble.family][0]
            # One sample of those that vary must not stand for all of them in what is timed together.
            if is_worst and not varies and step > (1 + _SLIGHT) * healthy:
                worst[trouble.family] = (step, key, trouble)
        if len(worst) < 2:
            return longest
        _, keys, together = zip(*worst.values(), strict=True)
        failed = frozenset(part for each in together for part in each.failed)
        moves = {rank: xpu for each in together for rank, xpu in each.moves.items()}
        return max(longest, self._shared_step(failed, moves, frozenset(keys)))

    def _step_of_moved_servers(self, moved: list[Trouble]) -> int:
        """Whether a moved server's flows collide is luck, so one such server cannot stand for all the others.

        They are timed together, in the first, fourth, ninth and so on of the placements that have about as
        many. Those between take the latest time, since each differs from the last by only a server or two.
        """
        moves = {rank: xpu for each in moved for rank, xpu in each.moves.items()}
        key = (Family.MOVED_SERVER, len(moved).bit_length() // 2)
        answers = self._answers[key]
        checksum = zlib.crc32(repr(sorted(moves.items())).encode())
        if checksum not in answers:
            timed = self._steps[key]
            if len(answers) + 1 == (len(timed) + 1) ** 2:
                timed[checksum] = self.exact_step(frozenset(), self._placement_after(moves))
            answers[checksum] = next(reversed(timed.values()))
        return answers[checksum]

    def _key_of_trouble(self, trouble: Trouble) -> Hashable:
        moves = trouble.moves
        if trouble.family is Family.MOVED_SERVER:
            classes_of = self._symmetry.classes_of
            return (
                trouble.family,
                classes_of([self.home[rank] for rank in moves]),
                classes_of([*moves.values()]),
            )
        if trouble.is_scattered and not self._times_whole:
            return self._key_of(trouble.failed, ()), self._spread_after(moves)
        return self._key_of(trouble.failed, tuple(moves.items()))

    def _spread_after(self, moves: Mapping[int, int]) -> Hashable:
        """For each kind of group, the fewest ranks that one has in a domain. That decides its algorithm.

        Without servers, the number of moves counts too, to within a factor of two, since each adds traffic
        between the racks.
        """
        wiring = self.topology.wiring
        domains = np.array(wiring.domain_of)[list(self._placement_after(moves))]
        fewest = []
        for groups in self._roles.groups:
            places = np.arange(len(groups))[:, None] * (domains.max() + 1) + domains[groups]
            fewest.append(int(np.unique(places, return_counts=True)[1].min()))
        return tuple(fewest), None if wiring.server_of else len(moves).bit_length()
