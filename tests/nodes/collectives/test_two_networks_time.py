"""Times on `dgx-h100` without its library: one server against `nvlink`, and several against a closed form."""

import asyncio

import numpy as np
import pytest

import fabriclab
from fabriclab.orchestrator.records.folder import read_observation

MIB = 2**20
NO_LIBRARY = {"library": "none"}
NO_ENGINES = {"switch.reduce_slots": 0, "scale_up.switch.reduce_slots": 0}
SLOW = [pytest.mark.slow, pytest.mark.timeout(900)]
SOAK = [pytest.mark.soak, pytest.mark.timeout(3000)]

# These figures are copied from the profiles `nvlink` and `infiniband`. They are in bytes and microseconds.
NVLINK_RATE = 4 * 900e3 / 8 * (1 - 26 / 154) * 4096 / (4096 + 32)
ADDING_RATE = 0.715 * NVLINK_RATE
RAIL_RATE = 400e3 / 8 * 4096 / (4096 + 26)
# From xPU to xPU: two host links, two cables with their FEC and optics, and a switch.
NVLINK_LATENCY = 2 * 0.150 + 2 * (0.0023 + 0.033) + 0.150
RAIL_LATENCY = 2 * 0.500 + 2 * (0.149 + 0.186) + 0.130
CALL_COST = 15.3
OFFLOAD_COST = 65
STEP_COST = 1.9
SMALL_RATE = 129e3
# What a rail carries of each segment, between two servers.
SHARE = 128 * 2**10


def software(cost, size):
    return 1 / (1 / cost + SMALL_RATE / size)


def closed_form(size, per_server, engines):
    """An allreduce between two servers, as docs/validation.md derives it."""
    segment = SHARE * per_server
    others = (per_server - 1) / per_server
    # Between two servers a rail carries its share once each way, with engines or without.
    on_rail = 1 / (per_server * RAIL_RATE)
    spreading = others / NVLINK_RATE
    # Among four ranks or fewer, the NVSwitches save too few bytes to pay.
    if engines and per_server > 4:
        reducing = 1 / ADDING_RATE
        on_nvlink = (1 + 1 / per_server) / NVLINK_RATE
        start = CALL_COST + software(OFFLOAD_COST, size)
        hop = NVLINK_LATENCY
        # A reduction first waits for the engine's credit.
        hops = 3
    else:
        reducing = spreading
        on_nvlink = reducing + spreading
        start = CALL_COST
        hop = software(STEP_COST, SHARE) + NVLINK_LATENCY
        hops = 2
    first_segment = segment * (reducing + on_rail + spreading) + hops * hop + 2 * RAIL_LATENCY
    by_stages = first_segment + (size - segment) * max(reducing, on_rail)
    # The first and the last stage share each GPU's NVLink.
    by_nvlink = hop + size * on_nvlink
    return start + max(by_stages, by_nvlink)


def sent_by_nics(folder):
    """The bytes that each NIC of the scale-out network has put on its cables."""
    lives = [life for life in read_observation(folder).lives if life.name.startswith("nic")]
    return np.array([sum(port.sent_bytes for port in life.reading.ports) for life in lives])


@pytest.mark.parametrize("engines", [True, False], ids=["engines", "no engines"])
@pytest.mark.parametrize(
    ("per_server", "size"),
    [
        (2, 2 * MIB),
        pytest.param(4, 8 * MIB, marks=SLOW),
        pytest.param(8, 16 * MIB, marks=SOAK),
        pytest.param(8, 64 * MIB, marks=SOAK),
    ],
)
def test_a_large_allreduce_takes_its_closed_form_and_each_nic_its_share(tmp_path, per_server, size, engines):
    keys = {"shape.xpus": 2 * per_server, "shape.xpus_per_host": per_server} | ({} if engines else NO_ENGINES)
    result = fabriclab.run("dgx-h100", size=size, set=keys | NO_LIBRARY, workers=0, out=tmp_path)
    assert result.algorithms == {"allreduce": ["hierarchical"]}
    assert bool(result.counters.switch_reductions) == engines
    assert result.time_us == pytest.approx(closed_form(size, per_server, engines), rel=0.05)
    assert sent_by_nics(tmp_path) == pytest.approx([size / per_server] * 2 * per_server, rel=0.03)


def test_without_segments_the_networks_take_turns(monkeypatch):
    # NVLink is slowed until it takes about as long as the rails.
    keys = {"shape.xpus": 4, "shape.xpus_per_host": 2, "scale_up.links.rate": "240Gbps", **NO_LIBRARY}
    job = {"size": 2 * MIB, "set": keys | {"scale_up.host.call_cost": 0}, "workers": 0}
    pipelined = fabriclab.run("dgx-h100", **job)
    monkeypatch.setattr("fabriclab.nodes.collectives.pipelined.SHARE_BYTES", 2**30)
    assert fabriclab.run("dgx-h100", **job).time_us > 1.3 * pipelined.time_us


@pytest.mark.slow
def test_software_is_paid_once_for_all_segments():
    keys = {"shape.xpus": 6, "shape.xpus_per_host": 3, "scale_up.switch.reduce_efficiency": 1, **NO_LIBRARY}

    def time_with(cost):
        costs = {"scale_up.host.call_cost": cost, "scale_up.host.offload_cost": cost}
        return fabriclab.run("dgx-h100", size=MIB, set=keys | costs, workers=0).time_us

    added = 49 + software(50, MIB) - software(1, MIB)
    assert time_with("50us") - time_with("1us") == pytest.approx(added, rel=0.01)


def test_reductions_that_overlap_share_an_engines_rate():
    async def main(xpu):
        await asyncio.gather(*(xpu.allreduce(np.ones(MIB // 16, np.float32), algo="switch") for _ in "ab"))

    result = fabriclab.run("plain", main, ranks=2, set={"switch.reduce_efficiency": 0.25}, workers=0)
    assert result.time_us == pytest.approx(MIB / 2 / (0.25 * 400e3 / 8 * 4096 / 4160), rel=0.05)


COLLECTIVES = ["allreduce", "allgather", "reduce_scatter", "broadcast", "alltoall", "dispatch"]


@pytest.mark.parametrize("name", COLLECTIVES)
@pytest.mark.parametrize("size", ["4KiB", "256KiB", pytest.param("16MiB", marks=SOAK)])
@pytest.mark.parametrize("library", ["none", pytest.param("nccl", marks=pytest.mark.slow)])
def test_a_collective_in_one_server_takes_as_long_as_on_nvlink(name, size, library):
    job = {"collective": name, "size": size, "ranks": 8, "workers": 0, "set": {"library": library}}
    server, alone = (fabriclab.run(topology, **job) for topology in ("dgx-h100", "nvlink"))
    assert server.algorithms == alone.algorithms
    assert server.time_us == pytest.approx(alone.time_us, rel=0.02)


def test_accesses_in_one_server_take_as_long_as_on_nvlink():
    async def main(xpu):
        window = await xpu.window(np.zeros(2**16, np.float32))
        times = [xpu.now]
        for access in (
            lambda: window.put(1, 0, np.ones(2, np.float32)),
            lambda: window.put(1, 0, np.ones(2**16, np.float32)),
            lambda: window.get(1, 0, 2),
            lambda: window.get(1, 0, 2**16),
            lambda: window.load(1, 0),
            lambda: window.store(1, 0, 1.0),
        ):
            if xpu.rank == 0:
                await access()
                await window.flush()
                times.append(xpu.now)
        await xpu.barrier()
        return np.diff(times)

    server, alone = (fabriclab.run(topology, main, ranks=2, workers=0) for topology in ("dgx-h100", "nvlink"))
    assert (alone.ranks[0].result > 0).all()
    assert server.ranks[0].result == pytest.approx(alone.ranks[0].result, rel=0.02)
