"""The library's times: against closed forms, measurements, and the same calls as flows."""

import numpy as np
import pytest

import fabriclab
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.nodes.collectives.nccl import plan
from tests.fidelity.test_phases import check
from tests.nodes.collectives.nccl.test_results import CALLS, NCCL, ONE_NODE, topology_for
from tests.support import servers

MIB = 2**20
# In bytes a microsecond: NVLink's payload rate, and a rail's.
NVLINK = 371_000
RAIL = 49_700
# From xPU to xPU over NVLink, in microseconds.
LATENCY = 0.52
HOPS = ("ll_hop", "ll128_hop", "simple_hop")
TIMES = (
    *HOPS,
    "launch",
    "ll128_start",
    "simple_start",
    "nvls_start",
    "ll_proxy",
    "ll128_proxy",
    "simple_proxy",
)
FREE = {**{f"nccl.{key}": 0 for key in TIMES}, "nccl.ll_rate": "1000GB/s", "nccl.channel_rate": "1000GB/s"}


def time_of(algo, size, gpus=8, collective="allreduce", fidelity="flow", **keys):
    keys = FREE | {"shape.xpus": gpus} | {f"nccl.{key}": value for key, value in keys.items()}
    job = {"collective": collective, "algo": f"nccl-{algo}", "size": size, "fidelity": fidelity}
    return fabriclab.run("dgx-h100", set=keys, workers=0, **job).time_us


@pytest.mark.parametrize("fidelity", ["timing", "flow"])
@pytest.mark.parametrize(("protocol", "share"), [("ll", 1 / 2), ("ll128", 120 / 128), ("simple", 1)])
def test_a_ring_takes_its_launch_its_hops_and_its_protocols_share_of_the_wire(protocol, share, fidelity):
    steps = 2 * (3 - 1)
    size = 3 * MIB // 2
    expected = 5 + steps * (2 + LATENCY + size / 3 / share / NVLINK)
    got = time_of(f"ring-{protocol}", size, 3, fidelity=fidelity, launch="5us", **dict.fromkeys(HOPS, "2us"))
    assert got == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("fidelity", ["timing", "flow"])
def test_few_channels_cannot_fill_the_wire(fidelity):
    def with_channels(channels):
        return time_of("ring-simple", MIB, 2, fidelity=fidelity, channels=channels, channel_rate="20GB/s")

    # The blocks move half the buffer three times: twice to send it, and once more to take the last out.
    assert with_channels(2) == pytest.approx(3 * MIB / 2 / 40_000 + 2 * LATENCY, rel=0.03)
    assert with_channels(24) < with_channels(2) / 5


@pytest.mark.parametrize("fidelity", ["timing", "flow"])
def test_only_a_message_that_leaves_its_node_pays_the_proxy(fidelity):
    def added(gpus):
        return time_of("tree-ll", 8, gpus, fidelity=fidelity, ll_proxy="7us") - time_of(
            "tree-ll", 8, gpus, fidelity=fidelity
        )

    # Four nodes make a tree of two levels, which is climbed and descended.
    assert [added(8), added(32)] == pytest.approx([0, 4 * 7], abs=0.01)


@pytest.mark.parametrize(
    ("algo", "collective", "of_a_nic", "of_nvlink"),
    [
        ("ring-simple", "allreduce", 2 * 31 / 32 / 8, 2 * 31 / 32 * 7 / 8),
        ("ring-simple", "broadcast", 1 / 8, 7 / 8),
        # A head has up to two children and a parent in one tree, and a parent in the other.
        ("tree-simple", "allreduce", 4 / 16, 2 * 7 / 8),
        ("nvls-tree", "allreduce", 4 / 16, 1 / 0.715),
        ("pxn", "alltoall", 24 / 32, 28 / 32),
    ],
)
def test_a_large_call_takes_what_its_busiest_wire_needs(algo, collective, of_a_nic, of_nvlink):
    size = 2**34
    expected = size * max(of_a_nic / RAIL, of_nvlink / NVLINK)
    assert time_of(algo, size, 32, collective) == pytest.approx(expected, rel=0.05)


def test_the_rates_follow_the_wires():
    def with_rails_of(rate):
        keys = {"links.rate": rate, "nccl.algorithm": "ring"}
        return fabriclab.run("dgx-h100", size="4GiB", set=keys, fidelity="flow").time_us

    assert with_rails_of("100Gbps") / with_rails_of("200Gbps") == pytest.approx(2, rel=0.03)


def test_two_h100_servers_take_what_was_measured():
    """An nccl-tests log in dstackai/dstack. The network's figures are fitted to it."""
    measured = {2**16: 37.55, 2**20: 77.82, 2**24: 200.98, 2**33: 34_381}
    ours = [fabriclab.run("dgx-h100", size=size, fidelity="flow").time_us for size in measured]
    assert ours == pytest.approx(list(measured.values()), rel=0.1)


def test_ten_h100_servers_take_what_was_measured():
    """The allreduce of 80 GPUs in xxrjun/nccl-tests-cluster. Nothing is fitted to it."""
    measured = {2**26: 940, 2**28: 1889, 2**30: 6119}
    job = {"set": {"shape.xpus": 80}, "fidelity": "flow"}
    ours = [fabriclab.run("dgx-h100", size=size, **job).time_us for size in measured]
    assert ours == pytest.approx(list(measured.values()), rel=0.15)


@pytest.mark.parametrize(("collective", "algo"), CALLS)
def test_each_description_sends_what_its_algorithm_does(collective, algo, monkeypatch):
    # The size divides among the ranks, the lanes and the lines of LL128.
    topology = ONE_NODE if topology_for(algo) is ONE_NODE else servers(6, 3) | NCCL
    check(monkeypatch, topology, collective, size=120 * 30 * 60, algo=algo)


@pytest.mark.slow
@pytest.mark.parametrize("collective", [name for name, algo in CALLS if algo in ("nccl-ring-ll", "nccl-pxn")])
@pytest.mark.parametrize("size", ["128KiB", "4MiB", pytest.param("64MiB", marks=pytest.mark.soak)])
def test_flows_take_as_long_as_frames_on_two_servers(collective, size):
    job = {"collective": collective, "size": size, "set": {"transport.burst": "auto"}, "workers": 0}
    frames, flows = (fabriclab.run("dgx-h100", fidelity=each, **job).time_us for each in ("timing", "flow"))
    assert flows == pytest.approx(frames, rel=0.13 if COLLECTIVES[collective].is_rooted else 0.07)


def test_a_fabric_of_one_network_is_one_node_only_without_a_proxy():
    async def main(xpu):
        await xpu.allreduce(np.ones(2), algo="nccl-ring-ll")

    def with_proxy(has_proxy):
        keys = FREE | NCCL | {"host.proxy": has_proxy, "nccl.ll_proxy": "10us", "shape.xpus": 3}
        return fabriclab.run("plain", main, set=keys, workers=0).time_us

    assert with_proxy(True) - with_proxy(False) == pytest.approx(2 * (3 - 1) * 10, rel=0.01)


def test_the_slices_of_a_chain_are_large_enough_to_keep_the_cables_busy(monkeypatch):
    def over_the_wires_time():
        job = {"collective": "broadcast", "size": 32 * MIB, "iters": 4, "fidelity": "flow"}
        last_step = fabriclab.run("dgx-h100", set={"shape.xpus": 8}, **job).steps_us[-1]
        return last_step / (32 * MIB / NVLINK)

    assert 1 < over_the_wires_time() < 1.7
    monkeypatch.setattr(plan, "_LEAST_SLICE_OF_A_CHAIN", plan._LEAST_SLICE)
    assert over_the_wires_time() > 3


@pytest.mark.parametrize(("collective", "algo"), [("allgather", "ring-ll"), ("allreduce", "tree-ll")])
def test_a_lone_rank_takes_only_the_launch(collective, algo):
    slow = {"launch": "5us", "ll_hop": "1us", "ll_rate": "1GB/s"}
    assert [time_of(algo, MIB, 1, collective, each, **slow) for each in ("timing", "flow")] == [5, 5]
