"""Which elements the program's own code touches, and that rewriting it changes nothing else."""

import re
import textwrap

import pytest

import fabriclab

NONE = ("", [])
ALL = list(range(12))


def reads(*elements):
    return "read", list(elements)


def writes(*elements):
    return "write", list(elements)


# `a` is a window of 12 elements, and `m` the same as 3 rows of 4.
STATEMENTS = {
    "a[3]": reads(3),
    "a[-1] = 1": writes(11),
    "a[2:4] += 1": writes(2, 3),
    "m[:, 1] = 1": writes(1, 5, 9),
    "m.T[::-1][0].copy()": reads(3, 7, 11),
    "m[1, 2]": reads(6),
    "m[[0, 2], [1, 3]]": reads(1, 11),
    "a[np.arange(12) % 5 == 0] = 1": writes(0, 5, 10),
    "a.view(np.uint8)[17]": reads(2),
    "m.T.flat[1] = 1": writes(4),
    "memoryview(a)[5]": reads(5),
    "bytes(memoryview(a)[:2])": reads(0, 1),
    "np.frombuffer(a, np.int64, 2, 8) + 1": reads(1, 2),
    "np.lib.stride_tricks.sliding_window_view(a, 2)[3].sum()": reads(3, 4),
    "row = m[1]; row *= 2": writes(4, 5, 6, 7),
    "box.part += 1": writes(0, 1),
    "parts[1] -= 1": writes(6, 7, 8, 9, 10, 11),
    "-a[:2]": reads(0, 1),
    "a[:2] == 0": reads(0, 1),
    "1 in a": reads(*ALL),
    "not a[4:5]": reads(4),
    "f'{a[:2]}'": reads(0, 1),
    "np.zeros(2)[:] = a[1:3]": reads(1, 2),
    "np.zeros(2)[a[1:3]]": reads(1, 2),
    "x, y = a[:2]": reads(0, 1),
    "[x for x in m[2]]": reads(8, 9, 10, 11),
    "next(iter(a))": reads(0),
    "next(reversed(a))": reads(11),
    "list(zip(range(2), a))": reads(0, 1),
    "max(*a[:2])": reads(0, 1),
    "sum(m)": reads(*ALL),
    "(lambda: a[7])()": reads(7),
    "a.fill(1)": writes(*ALL),
    "m[0].sort()": writes(0, 1, 2, 3),
    "np.sort(m[0])": reads(0, 1, 2, 3),
    "a.item(4)": reads(4),
    "a.take([1, 3])": reads(1, 3),
    "np.take(m, [1], axis=1)": reads(1, 5, 9),
    "np.put(a, [1, 3], 7)": writes(1, 3),
    "np.fill_diagonal(m, 1)": writes(0, 5, 10),
    "np.trace(m)": reads(0, 5, 10),
    "np.add(1, 2, out=a[:2])": writes(0, 1),
    "np.add(1, 2, a[:2])": writes(0, 1),
    "np.add.at(a, [2, 2, 4], 1)": writes(2, 4),
    "np.sum(np.ones((2, 2), int), axis=0, out=a[:2])": writes(0, 1),
    "np.copyto(a, 1, where=np.arange(12) == 3)": writes(3),
    "np.copyto(np.zeros(2), a[:2])": reads(0, 1),
    "np.where(np.arange(12) < 2, a, 0)": reads(0, 1),
    "np.concatenate([a[:1], a[4:5]])": reads(0, 4),
    "np.array(a[:2])": reads(0, 1),
    "m.T.reshape(-1)": reads(*ALL),
    "np.testing.assert_equal(a[:2].shape, (2,))": NONE,
    "xpu.rng.shuffle(a[:2])": writes(0, 1),
    "fabriclab.fold('sum', [a[:1], a[2:3]])": reads(0, 2),
    "zlib.crc32(a[:2])": reads(0, 1),
    "functools.partial(np.add, 1, out=a[:2])(2)": writes(0, 1),
    "xpu.start_send(0, a[:2])": reads(0, 1),
    "len(a), a.shape, a.nbytes, np.shape(a), np.zeros_like(a), a is None, isinstance(a, int)": NONE,
    "a[:3], m[0], m.T, a.reshape(2, 6), a.view(np.uint8), np.asarray(a), np.split(a, 2), a.ravel()": NONE,
    "sorted({1: a}), max({1: a}), sum({1: a}), bool([a]), copy.copy([a]), max([a])": NONE,
    "list(m), [row for row in m], [a] + [a], a.astype(np.int64, copy=False), a[:0].sum()": NONE,
}

# Rank 0 puts to each element from a line of its own, so the races of a statement list its elements.
PROBE = """\
import copy, functools, types, zlib
import numpy as np
import fabriclab

async def main(xpu):
    a = np.zeros(12, np.int64)
    m, box, parts = a.reshape(3, 4), types.SimpleNamespace(part=a[:2]), np.split(a, 2)
    win = await xpu.window(a)
    if xpu.rank == 0:
{puts}
        return
{statements}
"""


@pytest.fixture(scope="module")
def touched(tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "probe.py"
    puts = "\n".join(f"        await win.put(1, {element}, 0)" for element in ALL)
    statements = "\n".join(f"    a_[:] = 0; {statement}" for statement in STATEMENTS)
    # `eval` is not rewritten, and so resets the window unseen.
    source = PROBE.format(puts=puts, statements=statements.replace("a_[:] = 0", "eval('a.fill(0)')"))
    path.write_text(source)
    lines = source.splitlines()
    found = {statement: (set(), []) for statement in STATEMENTS}
    result = fabriclab.run("plain", path, ranks=2, races=True, check=False)
    assert {rank.error.type for rank in result.ranks if rank.error} == {"DataRace"}, result.ranks
    for race in result.races:
        put, own = sorted((race.first, race.second), key=lambda access: access.rank)
        kinds, elements = found[lines[own.line - 1].partition("; ")[2]]
        kinds.add(own.access)
        elements.append(int(re.search(r"1, (\d+)", lines[put.line - 1])[1]))
    return {statement: ("".join(kinds), sorted(elements)) for statement, (kinds, elements) in found.items()}


@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_statement_touches_just_its_elements(touched, statement):
    assert touched[statement] == STATEMENTS[statement]


UNCHANGED = '''\
from __future__ import annotations
import dataclasses, sys, traceback
import numpy as np

log = []

def say(value):
    log.append(repr(value))
    return value

class Base:
    def name(self):
        return "base"

@dataclasses.dataclass
class Child(Base):
    """Its text."""
    sizes: list[int] = dataclasses.field(default_factory=list)
    __hidden = 1
    __hidden += 1

    def name(self, extra: dict[str, int] = {}) -> tuple[str, ...]:
        self.__hidden += 1
        return super().name(), self.__hidden

    def __bool__(self):
        return say(False)

    @property
    def part(self):
        return say(self.sizes)

    @part.setter
    def part(self, value):
        say("set")

async def main(xpu):
    a = np.arange(4)
    await xpu.window(a)
    child = Child()
    say(child).part += say([1])
    say(a)[say(1)] += say(2)
    say(1) < say(2) < say(0) < say(3)
    if (child and say(1)) or not (child if a[0] == 0 else 1):
        say([last := int(x) for x in a])
    match a.tolist():
        case [0, -1 | 3, *rest] if rest[0] > 1:
            say(rest)
    say((child.name(), Child.__doc__, Child.__annotations__, Child.name.__annotations__, eval("last + 1")))
    say(a + await xpu.allreduce(a))
    source = np.ones(2)
    await xpu.allreduce(source)
    source.resize(3, refcheck=False)
    del child.sizes[say(0)]
    for failing in (lambda: a[9], lambda: child[0], lambda: np.add(a), lambda: (child
            .name(1, 2, 3)), lambda: list(np.array(1))):
        try:
            failing()
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            say((error, [each.lineno for each in frames if each.filename == __file__]))
    say((f"{a=}", sorted(locals()), sorted(globals()), sys._getframe().f_lineno))
    return log
'''


def test_rewriting_changes_nothing_that_a_program_does(tmp_path):
    path = tmp_path / "unchanged.py"
    path.write_text(UNCHANGED)
    plain, checked = (fabriclab.run("plain", path, ranks=2, races=races) for races in (False, True))
    assert checked.ranks[0].result == plain.ranks[0].result
    assert (checked.digest, checked.time_us) == (plain.digest, plain.time_us)


def test_a_forgotten_await_is_still_named():
    async def main(xpu):
        xpu.barrier()

    line = main.__code__.co_firstlineno + 1
    with pytest.raises(fabriclab.ProgramError, match=rf"py:{line}: barrier\(\) was never awaited"):
        fabriclab.run("plain", main, ranks=2, races=True)


def test_an_assert_in_a_test_keeps_pytests_explanation():
    async def main(xpu):
        assert xpu.size == 3

    with pytest.raises(AssertionError, match="2 == 3"):
        fabriclab.run("plain", main, ranks=2, races=True)


def test_a_helper_file_is_watched_too(tmp_path):
    (tmp_path / "helper.py").write_text("def total(a):\n    return a.sum()\n")
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""\
            import numpy as np, helper
            async def main(xpu):
                a = np.zeros(2)
                await (await xpu.window(a)).put(1 - xpu.rank, 0, [1, 2])
                helper.total(a)
        """)
    )
    (race,) = fabriclab.run("plain", tmp_path / "job.py", ranks=2, races=True, check=False).races
    places = {(access.file, access.line) for access in (race.first, race.second)}
    assert places == {(str(tmp_path / "job.py"), 4), (str(tmp_path / "helper.py"), 2)}


def test_a_function_with_no_source_is_not_passed_in_silence():
    # As under `python -c`. With no module's name, cloudpickle would search all that other tests have loaded.
    names = {"__name__": "__main__"}
    exec("async def main(xpu):\n    await xpu.barrier()", names)
    with pytest.warns(Warning, match="was not checked for races"):
        fabriclab.run("plain", names["main"], ranks=2, races=True)
