"""At `timing`, memory does not grow with the tensors, and flows may outlast the time limit."""

import tracemalloc
from unittest import mock

import pytest

import fabriclab
from fabriclab.nodes.collectives import ring
from fabriclab.nodes.services.base import pacing
from fabriclab.orchestrator.run.launch import Run
from tests.support import cli, errors, servers, write

KIB = 2**10
TERABYTE = 10**12
# The scale-up network brings a relay far more than its NIC can pass on.
RELAYS = servers(4, 2, outer="infiniband", inner="nvlink", spines=0)
LONG_LIVED = f"src,dst,size\n1,0,{TERABYTE}\n2,0,{TERABYTE}\n3,4,1000\n"
# Frames of 64 KiB keep these runs short, and the host link is far faster than the cables.
FEW_FRAMES = {"transport.burst": 16, "host.rate": "100Tbps", "shape.xpus": 3}


def timing(topology, **options):
    return fabriclab.run(topology, fidelity="timing", workers=0, **options)


def peak_memory(topology, **options):
    """That of the run alone, since reading its files takes more."""
    peaks = []
    execute = Run.execute

    def traced(*arguments, **keywords):
        tracemalloc.start()
        try:
            return execute(*arguments, **keywords)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    with mock.patch.object(Run, "execute", traced):
        timing(topology, **options)
    return peaks[0]


@pytest.fixture
def low_limits(monkeypatch):
    """Megabytes then meet the limits that gigabytes usually do."""
    monkeypatch.setattr(pacing, "LEAST_LIMIT", 16)
    monkeypatch.setattr(ring, "_SEGMENTS_UNDER_WAY", 16)


def growth(topology, small, large):
    timing(topology, **small)
    return peak_memory(topology, **large) - peak_memory(topology, **small)


@pytest.mark.parametrize(
    "job",
    [
        {"algo": "switch", "ranks": 2},
        {"algo": "ring", "collective": "reduce_scatter"},
        pytest.param({"algo": "ring", "collective": "broadcast", "ranks": 2}, marks=pytest.mark.soak),
        pytest.param({"algo": "switch", "collective": "broadcast", "ranks": 2}, marks=pytest.mark.soak),
        {"workload": "incast"},
    ],
    ids=str,
)
def test_memory_does_not_grow_with_the_tensors(job, low_limits):
    job = {**job, "set": FEW_FRAMES}
    assert growth("plain", {**job, "size": "4MiB"}, {**job, "size": "12MiB"}) < 24 * KIB


def test_without_pacing_the_queue_of_a_nic_would_grow():
    job = {"workload": "incast", "set": FEW_FRAMES}
    assert growth("plain", {**job, "size": "4MiB"}, {**job, "size": "12MiB"}) > 48 * KIB


@pytest.mark.parametrize("topology", ["plain", RELAYS], ids=["direct", "relayed"])
def test_a_terabyte_takes_no_more_memory_than_a_gigabyte(topology, tmp_path):
    small, large = (
        {"flows": write(tmp_path, f"{size}.csv", f"src,dst,size\n0,3,{size}\n"), "time_limit": "20us"}
        for size in (10**9, TERABYTE)
    )
    assert growth(topology, small, large) < 24 * KIB


@pytest.mark.parametrize(
    ("topology", "job"),
    [
        ("plain", {"collective": "scatter", "algo": "ring", "ranks": 3, "size": "9MiB"}),
        ("plain", {"collective": "broadcast", "algo": "switch", "ranks": 2, "size": "3MiB"}),
        (RELAYS, {"workload": "incast", "size": "3MiB"}),
    ],
    ids=["in order", "multicast", "relayed"],
)
def test_pacing_keeps_every_byte_right_and_no_cable_idle(topology, job, request):
    job = {**job, "workers": 0, "set": {"transport.burst": 4}}
    unpaced = fabriclab.run(topology, **job)
    request.getfixturevalue("low_limits")
    paced = fabriclab.run(topology, **job)
    assert paced.time_us == pytest.approx(unpaced.time_us, rel=0.02)


def test_a_paced_transfer_fails_with_its_peer(tmp_path):
    flows = write(tmp_path, "long.csv", f"src,dst,size\n0,1,{TERABYTE}\n")
    result = timing("plain", flows=flows, faults=["kill=xpu1,at=5us"], time_limit="1s", check=False)
    assert errors(result)[0] == "PeerUnreachable"


def test_flows_that_outlast_the_time_limit_give_their_bytes_so_far(tmp_path):
    result = timing("plain", flows=write(tmp_path, "long.csv", LONG_LIVED), time_limit="100us")
    first, second, short = result.flows
    assert result.ok and result.time_us == 100
    assert first.end_us is second.end_us is None
    # The two share one cable of 400 Gb/s.
    assert first.delivered + second.delivered == pytest.approx(100 * 400e3 / 8, rel=0.08)
    assert short.delivered == 1000 and short.end_us < 10


def test_the_summary_has_the_bytes_so_far(tmp_path):
    flows = write(tmp_path, "long.csv", LONG_LIVED)
    ran = cli("run", "plain", f"--flows={flows}", "--fidelity=timing", "--time-limit=20us", "--workers=0")
    assert ran.returncode == 0
    assert "stopped at the time limit" in ran.stdout and "2 of 3 had not ended" in ran.stdout
    assert "of 1,000,000,000,000 bytes" in ran.stdout


def test_a_run_in_which_nothing_landed_is_not_called_ok(tmp_path):
    flows = write(tmp_path, "long.csv", LONG_LIVED)
    with pytest.warns(match="3 flows had delivered nothing"):
        result = timing("plain", flows=flows, time_limit="100ns")
    assert result.jobs[0].ok is None


def test_a_full_run_fails_at_the_time_limit_and_still_gives_the_bytes(tmp_path):
    flows = write(tmp_path, "long.csv", "src,dst,size\n1,0,4MiB\n")
    job = {"flows": flows, "time_limit": "20us"}
    result = fabriclab.run("plain", workers=0, check=False, **job)
    assert errors(result)[0] == "TimeLimit"
    assert 0 < result.flows[0].delivered == timing("plain", **job).flows[0].delivered


def test_a_collective_fails_at_the_time_limit():
    assert set(errors(timing("plain", size="1GiB", time_limit="5us", check=False))) == {"TimeLimit"}
