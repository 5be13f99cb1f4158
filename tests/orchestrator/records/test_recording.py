import pytest

import fabriclab
from fabriclab.orchestrator.records.folder import read_observation
from tests.support import fingerprint

JOB = {"size": "64KiB", "iters": 4, "set": {"links.loss": 0.02, "shape.planes": 2, "shape.xpus": 3}}


@pytest.mark.slow
@pytest.mark.parametrize("topology", ["plain", "upn512"])
def test_observing_changes_nothing_and_sees_the_same_in_any_placement(tmp_path, topology):
    job = JOB | {"faults": ["kill=sw0,at=3us,duration=5us"]}
    unobserved = fabriclab.run(topology, **job)
    for workers in (0, 3):
        observed = fabriclab.run(topology, **job, workers=workers, out=tmp_path / str(workers), capture="*")
        assert fingerprint(observed) == fingerprint(unobserved)
    for name in ("capture.pcapng", "observed.json"):
        assert (tmp_path / "0" / name).read_bytes() == (tmp_path / "3" / name).read_bytes()


@pytest.mark.slow
def test_the_slots_of_an_idle_device_widen_in_a_worker_of_its_own_too(tmp_path):
    fabriclab.run(
        "plain", set={"shape.xpus": 3}, ranks=2, size="2MiB", fidelity="timing", workers=7, out=tmp_path
    )
    # Slots of 250 ns last for 32 us, and this job for about 44.
    assert {life.reading.series.interval for life in read_observation(tmp_path).lives} == {500_000}


def test_the_slots_add_up_to_the_counters(tmp_path):
    counters = fabriclab.run(
        "plain", **JOB | {"iters": 40}, faults=["kill=sw0,step=9,after=1us"], out=tmp_path
    ).counters
    series = [life.reading.series for life in read_observation(tmp_path).lives if life.reading.series]
    slots = [slot for each in series for port in each.ports.values() for slot in port.values()]
    assert sum(sent for sent, _, _ in slots) == counters.wire_bytes
    # What a dark cable swallows is counted at no port.
    assert 0 < sum(harmed for _, _, harmed in slots) <= counters.lost and counters.host_fallbacks
    assert sum(sum(each.retransmitted.values()) for each in series) == counters.retransmitted


@pytest.mark.slow
def test_a_longer_run_records_no_more(tmp_path):
    async def main(xpu):
        for _ in range(xpu.params["calls"]):
            await xpu.barrier()

    def size_after(calls):
        fabriclab.run("plain", main, ranks=2, params={"calls": calls}, out=tmp_path / str(calls))
        return sum(path.stat().st_size for path in (tmp_path / str(calls)).iterdir())

    assert size_after(2400) < 1.1 * size_after(300)
