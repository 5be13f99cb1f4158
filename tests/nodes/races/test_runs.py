"""The report, the option in each place where it can be given, and long runs."""

import gc
import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import fabriclab
from fabriclab.nodes.job import WORKLOADS
from fabriclab.nodes.races import judge
from fabriclab.nodes.races.history import Access
from fabriclab.nodes.races.order import Addition, Point
from fabriclab.orchestrator.cluster.authorization import checked_jobs
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.nodes.races import test_order
from tests.nodes.races.support import checked, marked_lines, racing_lines, windows

ROOT = Path(__file__).parents[3]
RACY = str(ROOT / "examples" / "race.py")


def test_a_race_names_both_accesses_and_the_command_that_repeats_it():
    with pytest.raises(fabriclab.DataRace, match=r"cure +await the push, or flush\(\)") as caught:
        fabriclab.run("plain", RACY, ranks=2, races=True, seed=7, workers=2, set={"links.delay": "1us"})
    (race,) = caught.value.races
    lines = Path(RACY).read_text().splitlines()
    assert (race.first.access, race.second.access) == ("push", "read")
    assert "inbox.push(peer, [(0, message)])" in lines[race.first.line - 1]
    assert "data == message" in lines[race.second.line - 1]
    assert race.first.rank != race.second.rank
    assert (race.seed, race.elements) == (7, "elements 0 to 31")
    words = shlex.split(race.command)
    assert words[:3] == ["fabriclab", "run", "plain"]
    assert {"--races", RACY, 'links.delay="1us"', "7"} <= set(words)


def test_checking_leaves_the_run_as_it_was():
    plain = fabriclab.run("plain", RACY, set={"links.loss": "1%"}, check=False)
    result = fabriclab.run("plain", RACY, set={"links.loss": "1%"}, check=False, races=True)
    assert (result.digest, result.time_us) == (plain.digest, plain.time_us)
    assert plain.races is None
    assert json.loads(json.dumps(result.to_json()))["races"][0]["first"]["file"] == RACY


def test_a_run_that_deadlocks_still_reports_its_race():
    async def main(xpu):
        *_, flags = await windows(xpu)
        await flags.put(0, 0, xpu.rank)
        await flags.wait_until(1, "==", 1)

    with pytest.raises(fabriclab.DataRace) as caught:
        fabriclab.run("plain", main, ranks=2, races=True)
    assert isinstance(caught.value.__cause__, fabriclab.Deadlock)


def test_an_intended_race_is_marked_on_any_line_of_its_statement():
    async def main(xpu):
        data, win, *_ = await windows(xpu)
        await win.put(
            0,
            0,
            [1, 2],  # race: intended
        )
        await win.put(0, 4, len("# race: intended"))  # races
        data[:2].sum()

    assert racing_lines(checked(main)) == marked_lines(main)


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.filterwarnings("ignore:.*changes the source")
def test_changing_a_source_in_flight_is_only_a_warning(waits):
    async def main(xpu):
        _, win, *_ = await windows(xpu)
        pushed, sent = np.ones((2, 4), np.int64)
        handles = [win.push(1 - xpu.rank, [(0, pushed)], ack="implicit"), xpu.start_send(1 - xpu.rank, sent)]
        for handle in handles if waits else ():
            await handle
        pushed[0] = 0
        sent += 1

    result = checked(main, ranks=2)
    assert result.ok
    assert len(result.warnings) == (0 if waits else 2)


FIFO = """\
import numpy as np

async def setup(group, max_bytes):
    slot = np.zeros(max_bytes, np.uint8)
    return [slot, await group.window(slot), await group.window(np.zeros(2, np.int64)), 0]

async def allreduce(group, x, op, state):
    slot, win, flags, calls = state
    state[3] += 1
    if group.params["credits"]:
        await flags.wait_until(1, ">=", calls)
    await win.put(1 - group.rank, 0, x.view(np.uint8), signal=(flags, 0, 1))
    await flags.wait_until(0, ">", calls)
    total = x + slot.view(x.dtype)
    await flags.store(1 - group.rank, 1, calls + 1)
    return total
"""


@pytest.mark.parametrize(("has_credits", "lines"), [(True, set()), (False, {12, 14})])
def test_only_an_algorithms_own_flags_order_its_steps(tmp_path, has_credits, lines):
    path = tmp_path / "fifo.py"
    path.write_text(FIFO)
    result = checked(None, ranks=2, algo=path, size=64, iters=3, params={"credits": has_credits})
    assert racing_lines(result) == lines


def test_drills_job_files_and_run_folders_have_the_option(tmp_path):
    drill = {"topology": "plain", "races": True, "job": {"program": RACY, "ranks": 2}}
    assert fabriclab.drill({**drill, "expect": {"error": "DataRace"}}).ok
    jobs = [{"name": name, "program": RACY, "xpus": 2, "races": name == "b"} for name in "ab"]
    result = fabriclab.run("plain", job={"jobs": jobs}, check=False, out=tmp_path / "run")
    assert [job.ok for job in result.jobs] == [True, False]
    assert [race.job for race in result.races] == ["b"]
    assert {rank.job for rank in result.ranks if not rank.ok} == {"b"}
    assert len(fabriclab.replay(tmp_path / "run").result.races) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"races": "maybe"}, "races: expected true or false"),
        ({"races": True, "fidelity": "timing"}, "races: the race checker"),
    ],
)
def test_what_cannot_be_checked_is_refused(options, message):
    with pytest.raises(fabriclab.ConfigError, match=message):
        fabriclab.run("plain", **options)


@pytest.mark.slow
@pytest.mark.parametrize("main", test_order.PROGRAMS, ids=lambda main: main.__name__)
def test_judging_in_small_batches_gives_the_same_verdicts(main, monkeypatch):
    monkeypatch.setattr(judge, "LOOKAHEAD", 1)
    monkeypatch.setattr(judge, "_LOOKAHEAD_PER_PAIR", 0)
    assert checked(main, params={"bug": False}).races == []
    monkeypatch.setattr(judge, "LOOKAHEAD", 64)
    assert racing_lines(checked(main, params={"bug": True})) == marked_lines(main)


@pytest.mark.slow
def test_a_long_run_forgets_and_still_finds_a_race_with_its_first_access(monkeypatch):
    monkeypatch.setattr(judge, "LOOKAHEAD", 16)
    monkeypatch.setattr(judge, "_LOOKAHEAD_PER_PAIR", 0)
    monkeypatch.setattr(judge, "_ADDITIONS", 0)
    held = []
    finish = judge.Judge.finish

    def count_and_finish(self):
        held.append(sum(isinstance(each, Point | Access | Addition) for each in gc.get_objects()))
        finish(self)

    async def main(xpu):
        data, win, _, flags = await windows(xpu)
        if xpu.rank == 2:
            await win.put(1, 6, [1, 2])  # races
            return await xpu.barrier()
        for step in range(xpu.params["steps"]):
            if xpu.rank == 0:
                await flags.wait_until(1, ">=", step - 1)
                win.push(1, [(step % 2 * 2, [1, 2])], signal=(flags, 0, 1), ack="implicit")
            else:
                await flags.wait_until(0, ">", step)
                data[step % 2 * 2]
                await flags.fetch_add(0, 1, 1)
                await flags.fetch_add(2, 0, 1)
        data[7]  # races
        return await xpu.barrier()

    monkeypatch.setattr(judge.Judge, "finish", count_and_finish)
    for steps in (20, 200):
        assert racing_lines(checked(main, params={"steps": steps})) == marked_lines(main)
    # Without forgetting, each step would add over twenty.
    assert held[1] < held[0] + 300


@pytest.mark.slow
@pytest.mark.parametrize("workload", sorted(WORKLOADS.keys() - {"llm"}))
def test_the_built_in_workloads_are_clean(workload):
    assert fabriclab.run("upn512", workload=workload, ranks=4, iters=2, races=True).races == []


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["switch", "ring", "tree", "halving-doubling", "direct", "hierarchical"])
def test_the_built_in_algorithms_are_clean(algo):
    assert fabriclab.run("upn512", algo=algo, size="4KiB", iters=2, races=True).races == []


PROGRAMS = [
    path
    for folder in ("examples", "drills/programs")
    for path in sorted((ROOT / folder).glob("*.py"))
    if "async def main(xpu" in path.read_text() and path.name != "race.py"
]


@pytest.mark.slow
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
def test_the_bundled_programs_are_clean(path):
    result = fabriclab.run("upn512", path, ranks=4, races=True)
    assert (result.races, result.warnings) == ([], [])


def test_the_other_examples_are_clean():
    assert checked(RACY, params={"mended": True}).ok
    assert checked(None, algo=ROOT / "examples" / "one_shot.py", size=64, iters=5).ok


def test_without_looking_ahead_a_late_addition_would_be_missed(monkeypatch):
    monkeypatch.setattr(judge, "LOOKAHEAD", 0)
    monkeypatch.setattr(judge, "_LOOKAHEAD_PER_PAIR", 0)
    assert (
        checked(test_order.two_senders_on_one_counter_with_a_late_verdict, params={"bug": True}).races == []
    )


def test_accesses_that_have_to_be_dropped_are_warned_of(monkeypatch):
    async def main(xpu):
        _, win, *_ = await windows(xpu)
        for index in range(8 if xpu.rank else 0):
            await win.put(0, index, 1)
        await xpu.barrier()

    monkeypatch.setattr(judge, "LOOKAHEAD", 2)
    monkeypatch.setattr(judge, "_LOOKAHEAD_PER_PAIR", 0)
    monkeypatch.setattr(judge, "REMEMBERED", 2)
    with pytest.warns(Warning, match="races with the oldest of them were not looked for"):
        assert checked(main, ranks=2).ok


def test_a_cluster_refuses_the_checker():
    topology = load_topology("plain")
    with pytest.raises(fabriclab.ConfigError, match="races: the checker needs all ranks in one process"):
        checked_jobs(build_job_set({"races": True}, topology, str), topology)
