"""Calls on parts of a job at `flow`, against the same calls as jobs of their own."""

import asyncio

import numpy as np
import pytest

import fabriclab
from fabriclab.nodes.collectives.kinds import ALLREDUCE, COLLECTIVES
from fabriclab.nodes.workloads.training import Training
from tests.support import servers

SIZE = 2**22


def returned_by(work, topology, monkeypatch, **options):
    """Runs `work(ranks)` as a job."""
    got = []

    async def flow_main(_, ranks):
        got.append(await work(ranks))

    monkeypatch.setattr(Training, "flow_main", flow_main)
    fabriclab.run(topology, workload="training", fidelity="flow", **options)
    return got[0]


@pytest.mark.parametrize("name", ["allreduce", "allgather", "alltoall"])
@pytest.mark.parametrize(
    "groups", [[[0, 1, 4, 5], [2, 3, 6, 7]], [[0, 1, 2, 3], [4, 5, 8, 9]]], ids=["alike", "unlike"]
)
def test_each_group_takes_as_long_as_a_job_on_its_xpus(name, groups, monkeypatch):
    topology = servers(12, 4)

    def work(ranks):
        return ranks.groups(np.array(groups)).collective(
            COLLECTIVES[name], SIZE, None, starts=0, dtype="fp32"
        )

    ends = returned_by(work, topology, monkeypatch)
    for xpus, own_ends in zip(groups, ends, strict=True):
        job = {"name": "a", "collective": name, "size": SIZE, "xpus": xpus}
        alone = fabriclab.run(topology, job={"jobs": [job]}, fidelity="flow")
        assert own_ends.max() / 1e6 == pytest.approx(alone.time_us, rel=0.01)


def test_groups_in_different_engines_do_not_wait_for_each_other(monkeypatch):
    async def work(ranks):
        groups = [ranks.groups(np.array([xpus])) for xpus in ([0, 1, 2], [3, 4, 5])]
        return await asyncio.gather(
            *(each.collective(ALLREDUCE, SIZE, "switch", starts=0) for each in groups)
        )

    keys = {"scale_up.switch.reduce_efficiency": 0.3}
    first, second = returned_by(work, servers(), monkeypatch, set=keys)
    assert first.max() == second.max()


def test_sends_in_flight_together_share_their_cable(monkeypatch):
    async def work(ranks):
        sends = [ranks.sends(np.array([0]), np.array([peer]), SIZE, np.zeros(1)) for peer in (1, 2)]
        return await asyncio.gather(*sends)

    # `plain` has 400 Gb/s, and 64 bytes of header for each 4,096.
    for (arrival,) in returned_by(work, "plain", monkeypatch):
        assert arrival == pytest.approx(2 * SIZE * 4160 / 4096 * 20, rel=0.02)
