"""Checked allreduces that go on when ranks are lost: with spares while they last, and then without."""

import numpy as np

from fabriclab import Group, PeerUnreachable, WrongResult, Xpu

STEPS, LENGTH = 6, 2000


async def regroup(group: Group) -> Group:
    try:
        return await group.shrink(replace=True)
    except PeerUnreachable:
        return await group.shrink()


async def main(xpu: Xpu) -> int:
    group: Group = xpu
    step, in_step = 0, not xpu.joined
    while step < STEPS:
        try:
            if not in_step:
                # Some may have finished the step that failed for others.
                step, in_step = int(await group.allreduce(step, "max")), True
            total = await group.allreduce(np.arange(LENGTH) * step + group.rank)
        except PeerUnreachable:
            group, in_step = await regroup(group), False
            continue
        if (total != np.arange(LENGTH) * step * group.size + sum(range(group.size))).any():
            raise WrongResult(f"the sum of step {step} is wrong")
        step += 1
        xpu.step()
    return group.size
