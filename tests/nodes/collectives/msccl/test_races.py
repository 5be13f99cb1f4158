"""A missing dependency is found without luck, and an ordered file raises no alarm."""

import itertools
import random
import re

import networkx as nx
import numpy as np
import pytest

import fabriclab
from fabriclab.nodes.collectives.msccl import races
from fabriclab.nodes.collectives.msccl.checked import MscclFile
from tests.nodes.collectives.msccl.files import DOUBLING, RING, File, edited, through_scratch
from tests.support import counted, run

DEPENDENCY = r'depid="(\d+)" deps="(\d+)"'


def without_each_dependency(text):
    """Gives the line of each, what it said, and the text that is left."""
    for found in re.finditer(DEPENDENCY, text):
        rest = text[: found.start()] + 'depid="-1" deps="-1"' + text[found.end() :]
        yield text.count("\n", 0, found.start()) + 1, found[0], rest


@pytest.mark.parametrize(("path", "dependencies"), [(RING, 20), (DOUBLING, 8)])
def test_each_dependency_of_an_example_is_missed_and_is_the_cure(path, dependencies):
    assert not MscclFile("a.xml", path.read_text()).races
    cases = list(without_each_dependency(path.read_text()))
    assert len(cases) == dependencies
    for line, dependency, text in cases:
        (race,) = MscclFile("a.xml", text).races
        is_nop = '"nop"' in text.split("\n")[line - 1]
        assert race.cure == f"write {dependency} " + (
            f"in a nop before line {line + 1}" if is_nop else f"on line {line}"
        )


def test_an_order_that_holds_only_through_another_rank_is_one(monkeypatch):
    """So few clocks are worked out at once that each rank has a pass of its own."""
    monkeypatch.setattr(races, "_CLOCK_ENTRIES_AT_ONCE", 1)
    text = through_scratch("allreduce", 3).text()
    assert not MscclFile("a.xml", text).races
    for _, dependency, rest in without_each_dependency(text):
        assert any(dependency in race.cure for race in MscclFile("a.xml", rest).races)


def test_a_read_may_be_the_one_that_must_come_first():
    file = File("allreduce", 2, 1, inplace=1)
    for rank in (0, 1):
        file.add(rank, "rrc", "i0", "i0", of=1 - rank)
        file.add(rank, "s", "i0", to=1 - rank)
    found = MscclFile("a.xml", file.text()).races
    assert [(race.first.action, race.second.action) for race in found] == [
        ("reads input chunk 0", "writes input chunk 0")
    ] * 2


def random_file(dice):
    """Gives a file, the graph of its waits, and what each step reads and writes."""
    file = File("allreduce", 3, 4, inplace=1)
    graph = nx.DiGraph()
    touches = {}

    def add(rank, kind, **block):
        earlier = [step for step in touches if step[0] == rank]
        awaited = dice.sample(earlier, min(len(earlier), dice.choice([0, 1, 1, 3])))
        src, dst = dice.sample(range(4), 2)
        step = (
            rank,
            *file.add(rank, kind, f"i{src}", f"o{dst}", after=[each[1:] for each in awaited], **block),
        )
        reads = {"s": {src}, "r": set(), "rrc": {src}, "cpy": {src}, "re": {src, dst}}[kind]
        touches[step] = (reads, set() if kind == "s" else {dst})
        graph.add_node(step)
        graph.add_edges_from((each, step) for each in earlier if each in awaited or each[1] == step[1])
        return step

    for _ in range(dice.randint(2, 7)):
        one, other = dice.sample(range(3), 2)
        if dice.random() < 0.25:
            add(one, dice.choice(["cpy", "re"]), chan=dice.randrange(2))
        else:
            graph.add_edge(add(one, "s", to=other), add(other, dice.choice(["r", "rrc"]), of=one))
    return file, graph, touches


@counted(150, 20_000)
def test_it_agrees_with_a_search_of_the_graph(count):
    verdicts = set()
    for seed in range(count):
        file, graph, touches = random_file(random.Random(seed))
        expected = {
            frozenset((one, other))
            for one, other in itertools.permutations(touches, 2)
            if one[0] == other[0] and touches[one][1] & (touches[other][0] | touches[other][1])
            if not nx.has_path(graph, one, other) and not nx.has_path(graph, other, one)
        }
        found = {
            frozenset((each.step.rank, each.step.block, each.step.number) for each in race)
            for race in MscclFile("a.xml", file.text()).races
        }
        assert found <= expected and bool(found) == bool(expected), seed
        verdicts.add(bool(found))
    assert verdicts == {True, False}


@pytest.fixture
def lucky(tmp_path):
    """The send no longer waits for the copy, which is over long before on a healthy run."""
    return edited(tmp_path, DOUBLING, 18, 'depid="0" deps="0"', 'depid="-1" deps="-1"')


def test_a_plain_run_that_is_lucky_warns_of_both_steps(lucky):
    with pytest.warns(UserWarning):
        warning = run(algo=lucky, size=64, workers=0).warnings[0]
    assert f"{lucky}:19: rank 0, thread block 2, step 1 (s) reads output chunk 0" in warning
    assert "rank 0, thread block 0, step 0 (cpy) on line 11, which writes output chunk 0" in warning


@pytest.mark.parametrize(("path", "line", "other"), [(RING, 12, 19), (DOUBLING, 19, 15)])
@pytest.mark.filterwarnings("ignore:.*a dependency on each nop")
def test_the_checker_names_both_steps(path, line, other, tmp_path):
    assert run(algo=path, size=64, races=True).races == []
    dependency = re.search(DEPENDENCY, path.read_text().split("\n")[line - 1])[0]
    algo = edited(tmp_path, path, line, dependency, 'depid="-1" deps="-1"')
    with pytest.raises(fabriclab.DataRace) as caught:
        run(algo=algo, size=64, races=True)
    (race,) = caught.value.races
    assert (race.first.line, race.second.line, race.second.file) == (other, line, str(algo))
    assert dependency in race.cure and "thread block" in race.first.access


def test_a_race_in_a_group_has_the_rank_of_the_job(lucky):
    async def main(xpu):
        if group := await xpu.split(0 if xpu.rank else None):
            await group.allgather(np.ones(4), algo=lucky)

    with pytest.raises(fabriclab.DataRace) as caught:
        run(main, 5, races=True)
    assert [race.first.rank for race in caught.value.races] == [1]


def test_a_call_orders_a_programs_accesses_as_any_collective_does():
    async def main(xpu):
        memory = np.zeros(1)
        window = await xpu.window(memory)
        await window.put((xpu.rank + 1) % 4, 0, [1])
        await xpu.allreduce(np.ones(4), algo=RING)
        return memory[0]

    assert run(main, 4, races=True).races == []


def test_a_program_is_not_left_to_its_luck(lucky):
    async def main(xpu):
        await xpu.allgather(np.ones(4), algo=lucky)

    with pytest.raises(fabriclab.DataRace, match=r"xml:19: .* on line 11"):
        run(main, 4, workers=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_hostile_schedule_delays_thread_blocks_until_the_result_is_wrong(lucky):
    with pytest.raises(fabriclab.WrongResult, match=r"xml:19: .* before all of that was written"):
        for seed in range(20):
            run(algo=lucky, size=64, iters=3, schedule="hostile", seed=seed, workers=0)


@counted(3, 200)
@pytest.mark.parametrize("algo", [RING, DOUBLING])
def test_the_examples_are_right_under_the_hostile_schedule(algo, count):
    for seed in range(count):
        assert run(algo=algo, size=64, iters=2, schedule="hostile", seed=seed, workers=0).ok
