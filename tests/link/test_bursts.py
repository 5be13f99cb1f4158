"""Bursts carry every byte, stay near exact times, and are announced."""

import pytest

import fabriclab
from fabriclab.link.port import Port
from tests.support import EVERY_DEVICE, HOSTILE, LEAF_SPINE, cli, fingerprint, run

AUTO = {"transport.burst": "auto"}
BULK = [
    ("plain", "allreduce", "switch", "4MiB", 3),
    ("plain", "allreduce", "ring", "6MiB", 3),
    ("infiniband", "allgather", "ring", "6MiB", 3),
    *(
        pytest.param(*case, None, marks=pytest.mark.soak)
        for case in [
            ("plain", "alltoall", "direct", "16MiB"),
            ("upn512", "allreduce", "switch", "32MiB"),
            ("nvlink", "allreduce", "switch", "32MiB"),
            ("rocev2", "allreduce", "ring", "16MiB"),
        ]
    ),
]


@pytest.fixture
def arrivals(monkeypatch):
    """The number of frames that each arrival stood for."""
    counts, real = [], Port._arrive

    def counting(self, frame):
        counts.append(frame.count)
        real(self, frame)

    monkeypatch.setattr(Port, "_arrive", counting)
    return counts


@pytest.mark.parametrize(("topology", "collective", "algo", "size", "ranks"), BULK)
def test_auto_is_within_3_percent_in_far_fewer_events(topology, collective, algo, size, ranks, arrivals):
    job = {"collective": collective, "algo": algo, "size": size, "ranks": ranks}
    exact, exact_events = fabriclab.run(topology, **job), len(arrivals)
    coarse = fabriclab.run(topology, set=AUTO, **job)
    assert coarse.time_us == pytest.approx(exact.time_us, rel=0.03)
    assert len(arrivals) - exact_events < exact_events / 1.5


def test_bursts_fill_every_plane():
    job = {"size": "48MiB", "ranks": 2, "algo": "ring", "set": {"shape.planes": 6, "transport.burst": "auto"}}
    at_full_rate = 48 * 2**20 * (4160 / 4096) * 8 / (6 * 400e3)
    assert fabriclab.run("plain", **job).time_us == pytest.approx(at_full_rate, rel=0.08)


def test_a_burst_is_pipelined_through_switches(tmp_path):
    (tmp_path / "one.csv").write_text("src,dst,size\n0,7,64KiB\n")
    fabric = {**LEAF_SPINE, "shape.spines": 1, "host.rate": "1000Tbps"}
    exact, coarse = (run(flows=tmp_path / "one.csv", set={**fabric, "transport.burst": n}) for n in (1, 16))
    # Stored whole in each of three switches, it would be later by three times this.
    one_cable_us = 65_536 * 8 / 400e3
    assert abs(coarse.time_us - exact.time_us) < one_cable_us / 4


def test_auto_keeps_to_a_sixteenth_of_the_message_and_a_quarter_of_the_window(tmp_path, arrivals):
    flows = tmp_path / "one.csv"
    for frames, window, most in ((64, 1024, 4), (4096, 32, 8)):
        flows.write_text(f"src,dst,size\n0,1,{frames * 4096}\n")
        arrivals.clear()
        run(flows=flows, xpus=2, set={**AUTO, "transport.window": window * 4096})
        assert 1 < max(arrivals) <= most


@pytest.mark.parametrize("burst", [3, 16, "auto"])
@pytest.mark.parametrize("algo", ["switch", "ring"])
def test_every_byte_is_right_through_loss_and_a_dead_spine(algo, burst):
    settings = {**HOSTILE, **LEAF_SPINE, "transport.burst": burst}
    result = run(xpus=4, size=1_200_004, algo=algo, set=settings, faults=["kill=spine0,at=6us"])
    assert result.counters.retransmitted > 0


@pytest.mark.slow
def test_placements_agree():
    job = {"xpus": 3, "size": "1MiB", "set": {**HOSTILE, "transport.burst": 8}}
    assert fingerprint(run(**job)) == fingerprint(run(**job, workers=EVERY_DEVICE))


@pytest.mark.parametrize(
    "command", ["run plain", "bench allreduce plain -b8 -e8", "bench put plain -b8 -e8", "compare plain"]
)
def test_the_output_says_when_it_is_on(command):
    small = [*command.split(), "--ranks=2", "--workers=0"]
    on, off = cli(*small, "--set=transport.burst=4"), cli(*small)
    assert "not exact" in on.stdout + on.stderr and "not exact" not in off.stdout + off.stderr


def test_bursts_keep_within_a_buffer_that_was_given():
    keys = {"links.replay_buffer": "9KiB", "shape.xpus": 2}
    exact, auto = (
        fabriclab.run("upn512", size="2MiB", set=keys | {"transport.burst": n}) for n in (1, "auto")
    )
    assert auto.time_us == pytest.approx(exact.time_us, rel=0.03)
    assert (
        "use 2, or auto"
        in cli("check", "uec", "--set=transport.window=32KiB", "--set=transport.burst=64").stderr
    )
