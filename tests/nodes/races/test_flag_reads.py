"""Which reads of one element are flag reads. Rank 1 runs each loop while rank 0 stores to that element."""

import textwrap

import pytest

from tests.nodes.races.support import checked, other_errors

PROGRAM = """
import contextlib
import numpy as np

async def main(xpu):
    flag = np.zeros(1, np.int64)
    win = await xpu.window(flag)
    total = 0
    if xpu.rank == 0:
        await xpu.compute("2us")
        await win.store(1, 0, 1)
        return
    with contextlib.suppress(KeyError):
{loop}
"""
POLLS = {
    "any of one element": """
        while not flag.any():
            await xpu.compute("1us")""",
    "leaves by raise": """
        while True:
            if flag[0]:
                raise KeyError
            await xpu.compute("1us")""",
    "returns from a loop in the branch": """
        while True:
            if flag[0]:
                for _ in range(2):
                    return
            await xpu.compute("1us")""",
    "breaks from the else of a loop in the branch": """
        while True:
            if flag[0]:
                for _ in range(2):
                    pass
                else:
                    break
            await xpu.compute("1us")""",
    "waits and continues": """
        while True:
            if not flag[0]:
                await xpu.compute("1us")
                continue
            break""",
    "continues past the exit": """
        for _ in range(99):
            await xpu.compute("1us")
            if not flag[0]:
                continue
            break""",
    "variable that is read again": """
        seen = flag[0]
        while not seen:
            await xpu.compute("1us")
            seen = flag[0]
        total += seen""",
    "variable that is returned": """
        for _ in range(99):
            seen = await win.load(1, 0)
            if seen:
                return seen
            await xpu.compute("1us")""",
    "variable that stops a worker": """
        while True:
            stop = flag[0] != 0
            if stop:
                break
            await win.put(0, 0, 1)""",
}
READS_DATA = {
    "bound that is read once": """
        count = flag[0]
        while total < count:
            total += 1""",
    "item that may be a sentinel": """
        for _ in range(2):
            item = flag[0]
            if item < 0:
                break
            total += item
            await xpu.compute("1us")""",
    "item that is checked at each step": """
        for step in range(2):
            await win.put(0, 0, step)
            item = flag[0]
            if item > step + 1:
                return "wrong"
        """,
    "item that is checked by raise": """
        for _ in range(2):
            await xpu.compute("1us")
            item = flag[0]
            if item > 1:
                raise KeyError""",
    "item that is skipped": """
        while total < 2:
            total += 1
            if not flag[0]:
                continue""",
    "break of an inner loop": """
        while total < 2:
            total += 1
            if flag[0]:
                for _ in range(2):
                    break""",
}


@pytest.mark.parametrize("name", [*POLLS, *READS_DATA])
def test_only_a_read_that_polls_is_excused(name, tmp_path):
    path = tmp_path / "loop.py"
    loop = textwrap.indent(textwrap.dedent((POLLS | READS_DATA)[name]), " " * 8)
    path.write_text(PROGRAM.format(loop=loop))
    result = checked(path, ranks=2)
    assert other_errors(result) == []
    assert len(result.races) == (name in READS_DATA)
