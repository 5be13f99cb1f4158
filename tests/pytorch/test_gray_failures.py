"""A script on an xPU that is slow, and under a manager that is dead."""

import json

import pytest

import fabriclab
from tests.support import write

pytestmark = [pytest.mark.torch, pytest.mark.timeout(400)]

# Each product takes 2 ms at 1 GFLOPS.
SCRIPT = """
    import json, sys, time, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    x, times = torch.ones(100, 100), []
    for step in range(5):
        start = time.perf_counter()
        x @ x
        computed = time.perf_counter()
        dist.all_reduce(torch.ones(1))
        times.append([1e3 * (computed - start), 1e3 * (time.perf_counter() - start)])
    with open(f"{sys.argv[1]}/{dist.get_rank()}.json", "w") as file:
        json.dump(times, file)
"""


def test_a_slow_xpu_stretches_a_scripts_computing_for_just_as_long_as_the_fault_lasts(tmp_path):
    faults = [
        # The first begins and ends inside one product, and the second covers the third and half the fourth.
        "degrade=xpu1,speed=0.5,at=500us,duration=1ms",
        "degrade=xpu1,speed=0.5,at=4400us,duration=6.1ms",
        # Scripts that may restart tell the manager when they end, and must not wait for its answer.
        "kill=manager",
    ]
    script = write(tmp_path, "products.py", SCRIPT)
    options = {"compute_rate": "1GFLOPS", "max_restarts": 1, "faults": faults, "workers": 0}
    fabriclab.run("plain", script=script, args=[tmp_path], ranks=2, **options)
    healthy, slowed = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert [step for _, step in healthy] == pytest.approx([2.5, 2.1, 4, 2.95, 2], abs=0.1)
    assert [computing for computing, _ in healthy] == pytest.approx([2] * 5, abs=0.01)
    assert slowed[2][0] == pytest.approx(4, abs=0.01)
