"""Faults whose times are days and years, which a 64-bit count of picoseconds cannot all hold."""

import numpy as np
import pytest

import fabriclab

DAY_US = 86_400e6
FAULTS = [
    {"kill": "spine0", "at": "30d", "duration": "2y"},
    {"pause": "spine1", "at": "45d", "duration": "3y"},
    {"fail": "leaf*-spine*", "mtbf": "5y", "mttr": "3h"},
]


async def for_fifty_days(xpu):
    await xpu.compute("30d")
    total = await xpu.allreduce(np.ones(100, np.float32))
    await xpu.compute("20d")
    return float(total[0])


@pytest.mark.filterwarnings("ignore:.*never fired")
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_fault_fires_after_a_month_and_may_last_for_years(workers):
    result = fabriclab.run("rocev2", for_fifty_days, ranks=2, faults=FAULTS, time_limit="1y", workers=workers)
    assert result.ok
    assert [fault["fired_us"] for fault in result.faults] == [30 * DAY_US, 45 * DAY_US, None]
    assert result.time_us == pytest.approx(50 * DAY_US)


def test_a_run_ends_where_the_clock_does():
    with pytest.raises(fabriclab.TimeLimit, match="100 d"):
        fabriclab.run("plain", lambda xpu: xpu.compute("2y"), ranks=2, time_limit="5y", workers=0).check()
