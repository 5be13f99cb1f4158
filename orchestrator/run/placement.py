"""Which devices share a process."""

from __future__ import annotations

from fabriclab.nodes.jobs.spec import Job, PairProgram
from fabriclab.orchestrator.topology.plan import Blueprint
from fabriclab.orchestrator.topology.wiring import Wiring
from fabriclab.runtime.protocol import Setup


def place(wiring: Wiring, workers: int) -> list[list[int]]:
    """The device numbers of each worker. An xPU stays with its NIC while there are few enough workers."""
    units = [[xpu, wiring.device_number(xpu)] for xpu in range(wiring.xpus)]
    units += [[wiring.device_number(switch)] for switch in wiring.switches]
    if workers > len(units):
        units = [[device] for unit in units for device in unit]
    count = max(1, min(workers, len(units)))
    shares = (
        units[len(units) * share // count : len(units) * (share + 1) // count] for share in range(count)
    )
    return [[device for unit in share for device in unit] for share in shares]


def worker_names(wiring: Wiring, groups: list[list[int]]) -> list[str]:
    names = [[wiring.device_name(device) for device in group] for group in groups]
    return ["+".join(each) if len(each) <= 3 else f"{each[0]}..{each[-1]}" for each in names]


class Layout:
    """A placement's consequences: what each worker is told, and how soon it can affect another."""

    def __init__(
        self,
        groups: list[list[int]],
        blueprint: Blueprint,
        job: Job,
        verbosity: int,
        keep_logs: bool,
        standing: bool,
    ) -> None:
        self.plans = blueprint.devices
        self.worker_of = {device: worker for worker, group in enumerate(groups) for device in group}
        self.setups = [
            Setup(
                blueprint.fabric,
                job,
                [blueprint.devices[device] for device in group],
                {},
                verbosity,
                keep_logs,
                standing,
            )
            for group in groups
        ]
        self.latencies: list[dict[int, int]] = [{} for _ in groups]
        for hop in blueprint.hops(with_loads=job.runs_user_code or isinstance(job.program, PairProgram)):
            near, far = self.worker_of[hop.sender], self.worker_of[hop.receiver]
            if near != far:
                self.setups[near].remote[hop.channel] = far
                self.latencies[near][far] = min(
                    hop.least_latency, self.latencies[near].get(far, hop.least_latency)
                )
