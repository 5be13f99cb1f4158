"""`transport.burst=auto`: large where that changes nothing, and single frames where flows contend."""

import pytest

import fabriclab
from fabriclab.link.port import Port
from fabriclab.nodes.collectives import pipelined
from fabriclab.nodes.collectives.nccl import ring
from fabriclab.transport.burst_governor import BurstGovernor
from fabriclab.transport.sender import Sender
from tests.support import servers, write

AUTO = {"transport.burst": "auto"}
MIB = 2**20
FRAME = 4096
# What a full run's bursts may have.
USUAL_FRAMES = 64


@pytest.fixture
def arrivals(monkeypatch):
    """The number of frames that each arrival of data stood for."""
    counts = []
    arrive = Port._arrive

    def counting(self, frame):
        if frame.is_data:
            counts.append(frame.count)
        arrive(self, frame)

    monkeypatch.setattr(Port, "_arrive", counting)
    return counts


def timing(topology, settings=AUTO, **job):
    return fabriclab.run(topology, fidelity="timing", workers=0, set=settings, **job)


@pytest.mark.parametrize(
    ("topology", "header", "job"),
    [
        ("upn512", 64, {"algo": "switch"}),
        ("upn512", 64, {"algo": "switch", "collective": "broadcast"}),
        ("infiniband", 26, {"algo": "ring"}),
    ],
    ids=str,
)
def test_a_gigabyte_moves_in_megabytes_at_the_rate_of_the_wire(topology, header, job, arrivals):
    result = timing(topology, size="1GiB", ranks=2, **job)
    on_the_wire_us = 1024 * MIB * (FRAME + header) / FRAME * 8 / 400e3
    assert result.time_us == pytest.approx(on_the_wire_us, rel=0.01)
    assert max(arrivals) * FRAME >= MIB
    assert result.counters.retransmitted == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"links.loss": 1e-6},
        {"links.credits": "2MiB"},
        {"transport.window": "2MiB"},
        {"transport.congestion": "dcqcn"},
        {"switch.reduce_slots": 8},
    ],
    ids=str,
)
def test_bursts_do_not_grow_where_that_could_change_the_outcome(settings, arrivals):
    timing(
        "infiniband", AUTO | settings, size="1GiB", ranks=2, algo="switch", time_limit="200us", check=False
    )
    assert 0 < max(arrivals) <= USUAL_FRAMES


def test_bursts_do_not_grow_beside_another_job(arrivals):
    jobs = [{"name": "bulk", "ranks": 2, "size": "1GiB"}, {"name": "small", "ranks": 2, "size": 8}]
    timing("infiniband", job={"jobs": jobs}, time_limit="200us", check=False)
    assert 1 < max(arrivals) <= USUAL_FRAMES


def test_auto_covers_the_scale_up_network_unless_that_has_its_own(arrivals):
    inside_a_server = {"ranks": 2, "algo": "ring", "size": "2MiB"}
    timing(servers(), AUTO | {"scale_up.transport.burst": 1}, **inside_a_server)
    assert max(arrivals) == 1
    timing(servers(), **inside_a_server)
    assert max(arrivals) > 1


@pytest.mark.soak
@pytest.mark.parametrize("size", ["64MiB", "416MiB"])
def test_coarser_bursts_keep_the_time_of_the_librarys_rings(size, arrivals, monkeypatch):
    job = {"size": size, "collective": "allgather"}
    coarse = timing("dgx-h100", **job)
    coarse_events = len(arrivals)
    monkeypatch.setattr(ring, "_LEAST_COARSE_MESSAGE", 2**60)
    fine = timing("dgx-h100", **job)
    assert coarse.time_us == pytest.approx(fine.time_us, rel=0.03)
    assert len(arrivals) - coarse_events > 4 * coarse_events


@pytest.mark.soak
def test_large_bursts_that_overtake_each_other_are_not_taken_for_lost(monkeypatch):
    job = {"size": "416MiB", "collective": "allgather"}
    assert timing("dgx-h100", **job).counters.retransmitted == 0
    monkeypatch.setattr(Sender, "_allow_for_deep_queues", lambda _: None)
    assert timing("dgx-h100", **job).counters.retransmitted > 0


@pytest.mark.soak
def test_merged_segments_keep_the_time_of_a_hierarchical_allreduce(arrivals, monkeypatch):
    topology = servers(4, 2, outer="infiniband", inner="nvlink")
    job = {"size": "64MiB", "algo": "hierarchical"}
    merged = timing(topology, **job)
    merged_events = len(arrivals)
    monkeypatch.setattr(pipelined, "_may_merge_segments", lambda *_: False)
    assert merged.time_us == pytest.approx(timing(topology, **job).time_us, rel=0.04)
    assert len(arrivals) - merged_events > 4 * merged_events


@pytest.mark.slow
def test_an_incast_under_a_controller_is_near_exact_only_with_the_governor(monkeypatch):
    job = {"workload": "incast", "size": "2MiB"}
    exact = timing("rocev2", {}, **job).time_us
    assert timing("rocev2", **job).time_us == pytest.approx(exact, rel=0.03)
    monkeypatch.setattr(BurstGovernor, "allowed", property(lambda _: 16, lambda *_: None), raising=False)
    assert timing("rocev2", **job).time_us != pytest.approx(exact, rel=0.06)


def test_a_flow_that_meets_no_queue_earns_its_bursts(tmp_path, arrivals):
    timing("rocev2", flows=write(tmp_path, "one.csv", "src,dst,size\n0,1,8MiB\n"))
    assert arrivals[0] == 1
    assert max(arrivals) >= 8


@pytest.mark.soak
@pytest.mark.parametrize("topology", ["torus", "uec"])
def test_an_alltoall_that_contends_is_near_exact(topology):
    job = {"collective": "alltoall", "algo": "direct", "size": "16MiB"}
    assert timing(topology, **job).time_us == pytest.approx(timing(topology, {}, **job).time_us, rel=0.04)
