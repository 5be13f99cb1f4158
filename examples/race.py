"""A program with a race that a healthy fabric hides, and that a chaos campaign finds.

fabriclab run plain --program examples/race.py                               passes
fabriclab chaos plain --program examples/race.py --runs 20                   finds it
fabriclab chaos plain --program examples/race.py --param mended=true         passes
"""

import numpy as np


async def main(xpu):
    data, ready = np.zeros(32, np.int64), np.zeros(1, np.int64)
    inbox, flags = await xpu.window(data), await xpu.window(ready)
    peer, message = (xpu.rank + 1) % xpu.size, np.arange(32)

    if xpu.params.get("mended"):
        inbox.push(peer, [(0, message)], signal=(flags, 0, 1))
    else:
        # The flag leaves after the data, but nothing makes it arrive after it.
        inbox.push(peer, [(0, message)])
        flags.push(peer, [(0, 1)])

    await flags.wait_until(0, "==", 1)
    assert (data == message).all(), "the flag came before the data"
