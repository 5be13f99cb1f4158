"""Programs that once hung, lost data or failed obscurely."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

from fabriclab import AccessError, CollectiveMismatch, PeerUnreachable
from tests.support import returned, write


@pytest.mark.parametrize("ack", ["explicit", "implicit"])
def test_free_waits_for_a_put_to_another_window_that_signals_this_one(fabric, ack):
    async def main(xpu):
        count = np.zeros(1, np.int32)
        window, flags = await xpu.window(np.zeros(2**16)), await xpu.window(count)
        if xpu.rank:
            window.push(0, [(0, np.ones(2**16))], signal=(flags, 0, 1), ack=ack)
        await flags.free()
        return int(count[0])

    assert returned(fabric.run("plain", main, ranks=2)) == [1, 0]


def test_modules_beside_a_program_are_not_reused_by_the_next_run(fabric, tmp_path):
    for value in (1, 2):
        folder = tmp_path / str(value)
        (folder / "beside_package").mkdir(parents=True)
        write(folder, "beside_module.py", f"VALUE = {value}")
        write(folder, "beside_package/inner.py", f"VALUE = {value}")
        program = write(
            folder,
            "job.py",
            """
            import beside_module, beside_package.inner

            async def main(xpu):
                return beside_module.VALUE, beside_package.inner.VALUE
            """,
        )
        assert returned(fabric.run("plain", program, ranks=1, workers=0)) == [(value, value)]


@pytest.mark.parametrize("algo", ["switch", "ring"])
def test_a_long_timeout_does_not_hide_a_lost_peer(fabric, algo):
    async def main(xpu):
        with pytest.raises(PeerUnreachable):
            await asyncio.wait_for(xpu.allreduce(1, algo=algo), 5)
        return xpu.now < 5

    assert returned(fabric.run("plain", main, ranks=3, faults=["down=nic2-sw0"])) == [True] * 3


@pytest.mark.parametrize("algo", ["switch", "ring"])
def test_a_long_timeout_does_not_hide_a_mismatch(fabric, algo):
    async def main(xpu):
        with pytest.raises(CollectiveMismatch):
            await asyncio.wait_for(xpu.allreduce(np.ones(1 + xpu.rank), algo=algo), 5)
        return xpu.now < 5

    assert returned(fabric.run("plain", main, ranks=3)) == [True] * 3


@pytest.mark.parametrize(
    ("dtype", "fits", "changes"),
    [
        (ml_dtypes.int4, 7, 8),
        (ml_dtypes.int4, -8, np.int8(-9)),
        ("S2", b"ab", b"abc"),
        ("float32", 1.5, None),
        ("float32", 1.5, "1.5"),
        ("float32", 1.5, 1j),
        ("bool", True, None),
        ("bool", 1, 2),
        ("int32", 2.0, 2.5),
        ("int32", 2, np.nan),
        ("uint8", 255, np.int64(256)),
        ("uint64", 2**64 - 1, np.int64(-1)),
        ("int64", 2**63 - 1, np.uint64(2**63)),
    ],
)
def test_a_put_that_would_change_a_value_is_refused(fabric, dtype, fits, changes):
    async def main(xpu):
        memory = np.zeros(1, dtype)
        window = await xpu.window(memory)
        await window.put(0, 0, [fits])
        with pytest.raises(AccessError, match="cannot hold"):
            await window.put(0, 0, [changes])
        return memory.item() == fits

    assert returned(fabric.run("plain", main, set={"shape.xpus": 1})) == [True]
