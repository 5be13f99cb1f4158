"""The plan of a rollout, and its rehearsal on paper, by which a plan that would do harm is refused."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.wording import some
from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.firmware.compatibility import Ruling
from fabriclab.orchestrator.topology.firmware.fleet import Fleet, Versions
from fabriclab.orchestrator.topology.keys.firmware import satisfies
from fabriclab.orchestrator.topology.keys.firmware_keys import LatencyTarget, Signature


class RolloutOutcome(enum.StrEnum):
    DONE = "done"
    # It ran to its end, but had to pass over devices that were dead.
    PARTIAL = "partial"
    ROLLED_BACK = "rolled back"
    # It went no further, and undid nothing.
    STOPPED = "stopped"
    # The job ended first.
    UNFINISHED = "unfinished"


class Batch(NamedTuple):
    # Such as 'batch 2 (spine2, spine3)'.
    name: str
    addresses: list[int]


@dataclass(frozen=True, kw_only=True)
class RolloutPlan:
    firmware: str
    # In the order in which they are upgraded.
    addresses: list[int]
    # How many devices go first, or their addresses. It is 0 if there is no canary.
    canary: int | list[int]
    batch_size: int
    reboot: int
    drains: bool
    target: LatencyTarget | None
    image: Signature | str | None

    @property
    def may_roll_back(self) -> bool:
        return bool(self.canary or self.target)

    def completion(self, skipped: list[str]) -> tuple[RolloutOutcome, str]:
        """How a rollout ends that has been through every batch, and has passed over these dead devices."""
        running = f"{len(self.addresses) - len(skipped):,} of {len(self.addresses):,} run it"
        if skipped:
            return RolloutOutcome.PARTIAL, f"{running}; the dead were passed over ({some(skipped)})"
        return RolloutOutcome.DONE, running

    def batches(self, wiring: Wiring, versions: Versions) -> list[Batch]:
        """They leave out the devices that run the version already."""
        due = [each for each in self.addresses if not satisfies(versions.get(each), self.firmware)]
        if isinstance(self.canary, int):
            canaries = due[: self.canary]
        else:
            canaries = [address for address in due if address in self.canary]
        rest = [address for address in due if address not in canaries]
        groups = {"the canary": canaries} if canaries else {}
        for number, start in enumerate(range(0, len(rest), self.batch_size), 1):
            groups[f"batch {number}"] = rest[start : start + self.batch_size]
        return [
            Batch(f"{title} ({some([wiring.names[each] for each in group])})", group)
            for title, group in groups.items()
        ]


class Rehearsal(NamedTuple):
    # Those that the plan leaves, if no batch misses a target.
    versions: Versions
    batches: list[Batch]
    # If the matrix quarantines a device after the last of those batches, a sentence that says so.
    quarantine: str | None


def rehearse(
    plan: RolloutPlan,
    fleet: Fleet,
    versions: Versions,
    *,
    out: Collection[int] = (),
    dead: Collection[int] = (),
    has_job: bool = True,
) -> Rehearsal:
    """Raises `ConfigError`, naming the batch, if some two xPUs would lose their last path.

    `out` are the channels that are down or drained already, and `dead` the addresses of dead devices. With no
    job, a plan that does not drain may cut the fabric, since that is the only way to upgrade an only switch.
    """
    wiring = fleet.trained.wiring
    ruling = fleet.ruling(versions)
    out = fleet.channels_at(dead).union(out)
    before = Reach(wiring, fleet.shut_channels(ruling) | out)
    # A NIC that has rebooted has lost its connections, and takes no more part in the job.
    lost_nics: list[int] = []
    done = []

    def require_whole(batch: Batch, ruling: Ruling, rebooting: Sequence[int], why: str) -> None:
        dark = fleet.shut_channels(ruling) | fleet.channels_at([*rebooting, *lost_nics])
        if (has_job or plan.drains) and (pair := before.pair_parted_in(Reach(wiring, dark.union(out)))):
            raise ConfigError(f"{batch.name} would leave xpu{pair[0]} no path to xpu{pair[1]}{why}")

    for batch in plan.batches(wiring, versions):
        living = [address for address in batch.addresses if address not in dead]
        require_whole(batch, ruling, living, why=_remedy(batch, has_outages=bool(out or ruling.quarantined)))
        if plan.target and not done and living and all(map(wiring.is_nic, living)):
            raise ConfigError(
                f"{batch.name} could never be held to slo, since a NIC that has rebooted carries no more of "
                "the job's traffic; leave slo out"
            )
        lost_nics += filter(wiring.is_nic, living if has_job else ())
        versions = {**versions, **dict.fromkeys(living, plan.firmware)}
        earlier, ruling = ruling, fleet.ruling(versions)
        done.append(batch)
        if has_job:
            _require_no_new_nic_limits(batch, earlier, ruling, wiring, lost_nics)
        if quarantine := quarantine_after(living, earlier, ruling, wiring):
            require_whole(batch, ruling, (), why=f", since {quarantine}; upgrade them in another order")
            return Rehearsal(versions, done, quarantine)
    return Rehearsal(versions, done, None)


def quarantine_after(upgraded: Collection[int], before: Ruling, after: Ruling, wiring: Wiring) -> str | None:
    """Says which device the matrix keeps out because of this batch, if it keeps any out."""
    for address, why in after.quarantined.items():
        if address in upgraded or address not in before.quarantined:
            return f"{wiring.names[address]} is quarantined for {why}"
    return None


def _remedy(batch: Batch, *, has_outages: bool) -> str:
    if has_outages:
        return " while other parts are out of service; bring those back first, or use smaller batches"
    if len(batch.addresses) > 1:
        return "; use smaller batches"
    return "; leave it out, or upgrade it with 'drain: false' on a standing cluster that has no job"


def _require_no_new_nic_limits(
    batch: Batch, before: Ruling, after: Ruling, wiring: Wiring, lost_nics: Collection[int]
) -> None:
    for nic, feature in sorted(after.nic_limits - before.nic_limits):
        if nic not in lost_nics:
            raise ConfigError(
                f"{batch.name} would leave {wiring.names[nic]} without {feature}, which its open connections "
                "cannot give up; upgrade it on a standing cluster that has no job"
            )
