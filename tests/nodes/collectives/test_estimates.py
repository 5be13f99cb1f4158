"""The automatic choice on fabrics whose paths differ."""

import numpy as np
import pytest

import fabriclab
from fabriclab.nodes.collectives import automatic
from fabriclab.nodes.collectives.estimate import CANDIDATES
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from tests.traffic import custom

HOSTS = {"switch.reduce_slots": 0}
# Groups of 3 and 2, whose ranks take turns, joined by a thin link.
GROUPS = custom(5, [*(f"nic{rank}-{'ab'[rank % 2]}" for rank in range(5)), "a-b-5"])
THIN = {"rate": "10Gbps"}
SHAPES = {
    "two groups": (GROUPS, HOSTS),
    "thin uplinks": (
        "plain",
        {"shape": {"kind": "leaf-spine", "xpus": 8, "xpus_per_leaf": 4, "spines": 1, "uplinks": THIN}}
        | HOSTS,
    ),
    "thin rows": (
        "plain",
        {
            "shape": {"kind": "mesh", "xpus": 6, "dims": [3, 2]},
            "overrides": [{"match": "r0..2-r3..5", "set": THIN}],
        }
        | HOSTS,
    ),
    "a thin plane": (
        "plain",
        {"shape": {"xpus": 4, "planes": 2}, "overrides": [{"match": "nic1-sw0", "set": THIN}]},
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "collective",
    ["allreduce", *(pytest.param(each.name, marks=pytest.mark.soak) for each in list(CANDIDATES)[1:])],
)
def test_the_choice_is_near_the_fastest_where_a_link_is_thin(shape, collective):
    topology, keys = SHAPES[shape]

    def took(algo):
        return fabriclab.run(topology, collective=collective, size="240KiB", algo=algo, set=keys).time_us

    assert took(None) <= 1.5 * min(map(took, CANDIDATES[COLLECTIVES[collective]]))


def test_by_the_rules_alone_it_is_several_times_slower(monkeypatch):
    estimated = fabriclab.run(GROUPS, size="120KiB", set=HOSTS)
    monkeypatch.setattr(automatic, "_CLEARLY_FASTER", np.inf)
    assert fabriclab.run(GROUPS, size="120KiB", set=HOSTS).time_us > 2 * estimated.time_us


@pytest.mark.parametrize("workers", [0, 3])
def test_each_group_of_a_program_chooses_by_its_own_paths(workers):
    async def main(xpu):
        local = await xpu.split(xpu.rank % 2)
        await local.reduce_scatter(np.ones((local.size, 4000)))
        return (await xpu.allreduce(np.ones(15_000)))[-1]

    result = fabriclab.run(GROUPS, main, set=HOSTS, workers=workers)
    assert result.algorithms == {"allreduce": ["hierarchical"], "reduce_scatter": ["direct"]}
    assert [rank.result for rank in result.ranks] == [5] * 5
