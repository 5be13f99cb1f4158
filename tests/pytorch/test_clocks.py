"""A script's clocks, timeouts and stores. One run of `scripts/clocks.py` serves most of these tests."""

import json
from pathlib import Path

import pytest

import fabriclab
from tests.support import cli, write

pytestmark = [pytest.mark.torch, pytest.mark.timeout(400)]

SCRIPT = Path(__file__).parent / "scripts/clocks.py"
# A product of two matrices of 100 by 100, at 1 GFLOPS.
PRODUCT = 2 * 100**3 / 1e9


def run_clocks(folder, workers):
    keys = {"xpu.tflops": "1GFLOPS", "links.rate": "1Gbps"}
    job = {"script": SCRIPT, "args": [folder], "ranks": 3, "start_date": "2025-01-01"}
    result = fabriclab.run("plain", **job, set=keys, workers=workers)
    return result.digest, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_clocks(tmp_path_factory.mktemp("clocks"), workers=0)


@pytest.fixture
def ranks(run):
    return run[1]


def near(seconds):
    """Within a few round trips to a store."""
    return pytest.approx(seconds, abs=2e-4)


def test_every_clock_starts_at_the_epoch_and_shows_a_sleep(ranks):
    assert ranks[0]["date"].startswith("2025-01-01T00:00:00.0")
    assert ranks[0]["epoch"] == near(1_735_689_600)
    assert ranks[0]["slept"] == [near(2.5)] * 8
    assert ranks[0]["timeit"] == near(1)
    assert ranks[0]["two days"] == near(2 * 86400)


def test_two_readings_differ_and_a_spin_ends(ranks):
    assert all(interval > 0 for interval in ranks[0]["nothing"])
    assert ranks[0]["spin"] == pytest.approx(0.05, rel=0.01)


def test_a_stopwatch_shows_the_topologys_rates(ranks):
    assert ranks[0]["product"] == ranks[0]["compiled"] == pytest.approx(PRODUCT, rel=1e-4)
    on_the_wire = 2**15 * 32 / 1e9
    assert on_the_wire < ranks[0]["allreduce"] < 1.2 * on_the_wire


def test_waiting_for_a_child_or_a_thread_does_not_carry_wall_time_into_the_run(ranks):
    for rank in ranks:
        assert [rank["event"], rank["child"], rank["thread"]] == [near(0)] * 3
        assert rank["child's file"] == near(0.01)
        assert rank["thread's flag"] == near(40)
        assert rank["server"] == near(0.05)
        assert rank["child is on the host's clock"]


def test_a_file_appears_when_it_is_written(ranks):
    # They write in turn, so only the last finds all three files at its first look.
    assert sorted(rank["files"] for rank in ranks) == [near(0), near(0.125), near(0.125)]
    assert [rank["late file"] for rank in ranks] == [pytest.approx(10 * PRODUCT, rel=0.02)] * 3


def test_a_loader_is_free_and_a_log_has_virtual_times(ranks):
    assert ranks[0]["rows"] == [[0], [1], [2], [3]]
    assert [ranks[0]["loader"], ranks[0]["logged"]] == [near(0)] * 2


def test_a_loop_of_waits_that_time_out_reaches_its_deadline(ranks):
    assert [ranks[0][f"deadline {way}"] for way in ("queue", "socket", "asyncio")] == [near(4 * 0.03)] * 3


def test_ranks_that_all_find_a_file_may_all_remove_it(ranks):
    assert [rank["removals"] for rank in ranks] == [["gone", "gone", "FileNotFoundError"]] * 3


def test_a_trace_works_and_a_warning_names_the_script(ranks):
    assert ranks[0]["traced"] == [3.5]
    assert ranks[0]["warned in"] == [str(SCRIPT)]


def test_no_way_of_waiting_for_a_file_stops_its_writer(ranks):
    assert ranks[1]["file's text"] == near(0.002)
    assert ranks[1]["file, with an event for a sleep"] == near(0.03)


def test_ranks_hold_a_lock_in_turn(ranks):
    assert sorted(rank["flock"] for rank in ranks) == pytest.approx(
        [PRODUCT, 2 * PRODUCT, 3 * PRODUCT], rel=0.05
    )
    # That package tries again every 50 ms.
    assert sorted(rank["filelock"] for rank in ranks) == [near(0.12), near(0.15 + 0.12), near(0.3 + 0.12)]


def test_a_short_message_fills_the_front_of_a_recv_with_a_note(ranks):
    values, note = ranks[1]["front"]
    assert values == [[1, 2], [3, 9]]
    assert "only the front" in note


def test_a_stores_key_arrives_when_it_is_set(ranks):
    assert [rank["key"] for rank in ranks] == [near(7)] * 3
    assert ranks[1]["checks"] == pytest.approx(0.1, rel=0.02)
    assert sorted(rank["place"] for rank in ranks) == [1, 2, 3]
    assert {ranks[1]["item"], ranks[2]["item"]} == {"a", "b"}
    assert len({rank["prefix"] for rank in ranks}) == 1


@pytest.mark.parametrize(
    ("name", "seconds", "error"),
    [
        ("no key", 3, "DistStoreError: wait timeout after 3000ms"),
        ("tcp", 9, "DistStoreError: wait timeout after 9000ms, keys: /nothing"),
        ("no server", 2, "no rank serves a TCPStore on port 12346"),
        ("group", 4, "CallTimeout: Timed out waiting 4000ms of virtual time for the allreduce of ranks 0-2"),
        ("default group", 1, "Timed out waiting 1000ms of virtual time for the allreduce"),
        ("closed group", 0, "the group is closed"),
        ("recv", 10 + 6, "for the recv from rank 1"),
        ("monitored", 3, "Ranks 1, 2 failed to pass monitoredBarrier in 3000 ms"),
    ],
)
def test_timeouts_are_virtual(ranks, name, seconds, error):
    assert ranks[0][name] == near(seconds)
    assert error in ranks[0][f"{name} error"]


def test_a_monitored_barrier_passes_in_time_and_tells_those_that_are_late(ranks):
    assert ranks[0]["in time"] == near(2)
    assert not any("in time error" in rank for rank in ranks)
    assert "Rank 2 successfully reached monitoredBarrier, but" in ranks[2]["monitored error"]


def test_short_overloads_and_ddps_own_hooks(ranks):
    assert ranks[0]["short"] == [[3, 2, 6, 10, 30], [1, 2, 3], [1, 2, 3]]
    assert ranks[1]["short"][0] == [3, 2, 2, 20, 60]
    assert ranks[0]["options"] == 6
    # The mean is 6.0001, which half precision rounds.
    assert ranks[0]["gradient"] == 6


@pytest.mark.soak
@pytest.mark.parametrize("workers", [1, 4])
def test_it_all_repeats_in_another_placement(run, tmp_path, workers):
    assert run_clocks(tmp_path, workers) == run


def test_the_hosts_clocks_and_free_computing_on_request(tmp_path):
    script = write(
        tmp_path,
        "free.py",
        """
        import os, time, torch
        assert abs(time.time() - os.stat(__file__).st_mtime) < 1000
        time.sleep(0.1)
        weight = torch.ones(100, 100, requires_grad=True)
        optimiser = torch.optim.SGD([weight], 0.1)
        for _ in range(2):
            (weight @ weight).sum().backward()
            optimiser.step()
        """,
    )
    flags = "--set=xpu.tflops=1GFLOPS", "--compute-rate=free", "--host-clock", "--nproc-per-node=1"
    done = cli("torchrun", "plain", *flags, script)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 us virtual" in done.stdout
    assert "2; no step time" in done.stdout and "median" not in done.stdout


@pytest.mark.soak
def test_a_deadline_loop_that_pauses_unseen_ends_at_the_stall_limit(tmp_path):
    source = """
        import ctypes, time
        end = time.time() + 60
        while time.time() < end:
            ctypes.CDLL(None).usleep(2000)
    """
    done = cli(
        "torchrun", "plain", "--nproc-per-node=1", "--stall-limit=20s", write(tmp_path, "a.py", source)
    )
    assert done.returncode == 1 and "only looked at the clock" in done.stderr


@pytest.mark.soak
def test_without_a_rate_a_function_is_really_compiled(tmp_path):
    script = write(
        tmp_path,
        "compiles.py",
        """
        import torch
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph)
            return graph
        square = torch.compile(lambda x: x @ x, fullgraph=True, backend=backend)
        assert square(torch.ones(2, 2)).sum() == 8 and len(graphs) == 1
        """,
    )
    assert fabriclab.run("plain", script=script, ranks=1, workers=0).ok


@pytest.mark.soak
def test_polling_outlasts_a_long_sleep_but_not_for_ever(tmp_path, monkeypatch):
    # The sleep ends just as the budget does, at one event for each poll.
    monkeypatch.setattr("fabriclab.orchestrator.run.livelock.POLLING_BUDGET", 3000)
    script = write(
        tmp_path,
        "polls.py",
        """
        import os, pathlib, sys, time
        folder = pathlib.Path(sys.argv[1])
        if os.environ["RANK"] == "0":
            time.sleep(3)
            (folder / "first").touch()
            sys.exit()
        while not (folder / "first").exists():
            time.sleep(0.001)
        (folder / "seen").touch()
        while not (folder / "never").exists():
            time.sleep(0.001)
        """,
    )
    with pytest.raises(fabriclab.TimeLimit, match="only sleep or poll"):
        fabriclab.run("plain", script=script, args=[tmp_path], ranks=2, workers=0)
    assert (tmp_path / "seen").exists()
