"""Clean: the version reads are flag reads, and the speculative read of the record is marked as intended."""

import numpy as np


async def snapshot(version, record):
    while True:
        before = await version.load(0, 0)
        value = await record.get(0, 0, 4)  # race: intended
        after = await version.load(0, 0)
        if before == after and before % 2 == 0:
            return value


async def main(xpu):
    fields = np.zeros(4, np.int64)
    record, version = await xpu.window(fields), await xpu.window(np.zeros(1, np.int64))
    if xpu.rank == 0:
        for update in (1, 2, 3):
            await version.fetch_add(0, 0, 1)
            fields[:2] = update
            await xpu.compute("2us")
            fields[2:] = update
            await version.fetch_add(0, 0, 1)
            await xpu.compute("3us")
    else:
        assert len(set(await snapshot(version, record))) == 1
