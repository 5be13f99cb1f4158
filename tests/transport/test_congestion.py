"""Go-back-N, and the congestion controllers."""

import functools

import pytest

import fabriclab
from tests.support import ROOT, cli, cli_json, write
from tests.traffic import FRAME_US, MIB, PLAIN, incast, mean_queue, send, shares_once_settled

EXAMPLE = str(ROOT / "examples/delay_controller.py")
CONTROLLERS = ["dcqcn", "hpcc", "nscc", "rccc", "tcp", EXAMPLE]


def test_go_back_n_resends_many_times_what_selective_retransmit_does():
    selective, go_back = (
        send([(0, 1, 8 * MIB)], {"links.loss": 0.01, "transport.recovery": recovery}).counters
        for recovery in ("selective", "go-back-n")
    )
    assert 0 < selective.retransmitted <= selective.lost
    assert go_back.retransmitted > 8 * selective.retransmitted


def test_go_back_n_takes_spraying_for_loss():
    uneven = {
        "shape.planes": 2,
        "transport.recovery": "go-back-n",
        "overrides": [{"match": "nic0-sw1", "set": {"delay": "2us"}}],
    }
    assert send([(0, 1, MIB // 4)], uneven).counters.retransmitted == 0
    assert send([(0, 1, MIB // 4)], {**uneven, "transport.paths": "spray"}).counters.retransmitted > 64


@functools.cache
def settled(controller, senders, frames):
    return shares_once_settled(senders, frames, {"transport.congestion": controller})


@pytest.mark.slow
@pytest.mark.parametrize("controller", CONTROLLERS)
@pytest.mark.parametrize(
    ("senders", "frames"),
    [(3, 8000), *(pytest.param(senders, 100_000, marks=pytest.mark.soak) for senders in (2, 4, 8))],
)
def test_a_controller_shares_a_bottleneck_fairly_and_keeps_it_busy(controller, senders, frames):
    shares, result = settled(controller, senders, frames)
    assert shares.sum() >= 0.9
    assert shares.sum() ** 2 / senders / (shares**2).sum() >= 0.95
    assert controller == "tcp" or mean_queue(result) < 0.6 * mean_queue(settled("none", senders, frames)[1])


@pytest.mark.slow
@pytest.mark.parametrize(("controller", "off"), [("dcqcn", "switch.ecn"), ("hpcc", "transport.telemetry")])
def test_without_its_signal_a_controller_lets_the_queue_grow(controller, off):
    flows, settings = incast(3, 4 * MIB), {"transport.congestion": controller}
    assert mean_queue(send(flows, {**settings, off: False})) > 3 * mean_queue(send(flows, settings))


@pytest.mark.parametrize("controller", CONTROLLERS)
def test_a_controller_gets_through_a_hostile_wire_and_an_outage(controller):
    settings = {"transport.congestion": controller, "links.loss": 0.05, "links.reorder": 0.05}
    result = send(incast(3, MIB // 2), settings, faults=["flap=nic0-sw0,at=30us,duration=50us"])
    assert result.counters.retransmitted > 0


def test_rccc_asks_for_credit_at_once_when_its_last_frames_were_trimmed():
    settings = {"transport.congestion": "rccc", "switch.trim": True, "switch.buffer": "16KiB"}
    result = send(incast(4, 32_768), {**settings, "transport.least_timeout": "1ms"})
    assert result.counters.trimmed > 0 and result.time_us < 32 * FRAME_US + 4 * 5


def test_tcp_pays_for_the_kernel_and_for_a_lost_last_frame():
    def small_us(congestion, *faults):
        return send([(0, 1, 8)], {"transport.congestion": congestion}, faults=faults).time_us

    # In and out of the kernel, for the data and for the news that it has landed.
    assert small_us("tcp") - small_us("none") == pytest.approx(4 * 10, abs=0.1)
    lost = "flap=nic0-sw0,duration=12us"
    assert small_us("tcp", lost) > 1000 > 50 > small_us("none", lost)


def controller_file(folder, body):
    return write(
        folder, "mine.py", f"import fabriclab\nclass Mine(fabriclab.CongestionController):\n    {body}\n"
    )


@pytest.mark.slow
def test_a_users_controller_sets_the_rate_in_any_placement_and_in_a_replay(tmp_path):
    file = controller_file(tmp_path, "def on_ack(self, ack): self.rate = self.path.rate / 4")
    flows = write(tmp_path, "flows.csv", "src,dst,size\n0,1,4MiB")
    job = ["run", "htsim", "--flows", flows, "--set=transport.congestion=mine.py"]
    packed = cli_json(*job, "--workers=0", "--out=kept", cwd=tmp_path)
    assert packed["time_us"] == pytest.approx(4 * 1024 * FRAME_US, rel=0.03)
    assert cli_json(*job, "--workers=3", cwd=tmp_path)["digest"] == packed["digest"]
    file.unlink()
    assert cli("replay", tmp_path / "kept").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def on_ack(self, ack): 1 / 0", "mine.py:3: ZeroDivisionError"),
        ("def on_ack(self, ack): self.window = None", "must be numbers"),
        ("def on_ack(self, ack): self.rate = float('nan')", "must be numbers"),
        ("def __init__(self, path): pass", "AttributeError"),
        ("def on_ack(self, ack): raise SystemExit", "mine.py:3: SystemExit"),
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_mistake_in_it_is_an_error_that_points_there(tmp_path, body, message, workers):
    settings = {"transport.congestion": str(controller_file(tmp_path, body))}
    with pytest.raises(fabriclab.FabricError, match=message):
        send([(0, 1, MIB)], settings, workers=workers)


@pytest.mark.parametrize("setting", ["window = 0", "window = -5", "rate = 0", "window = self.rate = 1e999"])
def test_whatever_it_decides_the_job_ends(tmp_path, setting):
    file = controller_file(tmp_path, f"def on_ack(self, ack): self.{setting}")
    assert fabriclab.run(
        PLAIN, algo="ring", ranks=2, size="256KiB", set={"transport.congestion": str(file)}
    ).ok
