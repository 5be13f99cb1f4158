"""What each placement costs against one process, and what one grant of time to a worker costs."""

import os
import statistics

from whole_command import cost_of

import fabriclab
from fabriclab.orchestrator.control.clock import Clock

JOBS = [
    ("upn512 --size 4MiB", (2, 17), 5),
    ("upn512 --size 4MiB --algo ring", (2, 17), 3),
    ("upn512-512 --set shape.xpus=256 --size 1MiB", (2,), 1),
    ("upn512-512 --workload moe --param top_k=8", (2,), 1),
    ("upn512-512 --size 1MiB", (2,), 1),
]


def cost_of_a_grant():
    """The CPU time that a process per device adds to further iterations, by the grants that they take."""
    grants = []
    real = Clock._grant

    def counted(self, worker, end):
        grants.append(worker)
        return real(self, worker, end)

    def measure(workers, iters):
        grants.clear()
        before = sum(os.times()[:4])
        fabriclab.run("upn512", size="1MiB", iters=iters, workers=workers)
        return sum(os.times()[:4]) - before, len(grants)

    def further_iterations(workers):
        short_cpu, short_grants = measure(workers, iters=1)
        long_cpu, long_grants = measure(workers, iters=17)
        return long_cpu - short_cpu, long_grants - short_grants

    Clock._grant = counted
    spread_cpu, spread_grants = further_iterations(workers=17)
    alone_cpu, _ = further_iterations(workers=0)
    Clock._grant = real
    return (spread_cpu - alone_cpu) / spread_grants


def main():
    print("| Job | Workers | Wall time | Against one process |\n| --- | --- | --- | --- |")
    for job, placements, rounds in JOBS:
        walls = [[cost_of(f"{job} --workers {n}").wall for n in (0, *placements)] for _ in range(rounds)]
        for column, workers in enumerate(placements, 1):
            wall = statistics.median(each[column] for each in walls)
            ratio = statistics.median(each[column] / each[0] for each in walls)
            print(f"| `{job}` | {workers} | {wall:.1f} s | {ratio:.2f} |", flush=True)
    print(f"A grant costs {cost_of_a_grant() * 1e6:.0f} us of CPU time in all.")


if __name__ == "__main__":
    main()
