"""Frame-hops per CPU second in each placement, and memory per worker: `make bench`.

Each rate is the difference between a long job and a short one, which leaves start-up out. Placements
are interleaved and the median is taken, because a shared machine's speed drifts.
"""

import os
import statistics
import threading

import psutil

import fabriclab

ROUNDS = 3
SIZE = "4MiB"
EVERY_DEVICE = 10**6
PLACEMENTS = {"one process": 0, "3 workers": 3, "a process per device": EVERY_DEVICE}


def cpu_and_hops(workers, iters, algo):
    before = sum(os.times()[:4])
    result = fabriclab.run("upn512", size=SIZE, algo=algo, iters=iters, workers=workers)
    return sum(os.times()[:4]) - before, result.counters.frame_hops


def hops_per_cpu_second(workers, algo):
    (short_cpu, short_hops), (long_cpu, long_hops) = (cpu_and_hops(workers, iters, algo) for iters in (1, 4))
    return (long_hops - short_hops) / (long_cpu - short_cpu)


def memory_per_worker(xpus):
    """The peak of the launcher's and workers' proportional set sizes, so shared pages count once."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.05):
            try:
                peak.append(sum(each.memory_full_info().pss for each in psutil.Process().children(True)))
            except psutil.Error:
                continue

    watcher = threading.Thread(target=watch)
    watcher.start()
    result = fabriclab.run("upn512", size="64KiB", iters=10, set={"shape.xpus": xpus}, workers=EVERY_DEVICE)
    done.set()
    watcher.join()
    return max(peak) / result.processes, result.processes


def main():
    fabriclab.run("upn512")
    print(f"allreduce of {SIZE} on 8 xPUs, in frame-hops per CPU second of all processes")
    for algo in ("switch", "ring"):
        rounds = [[hops_per_cpu_second(each, algo) for each in PLACEMENTS.values()] for _ in range(ROUNDS)]
        rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
        for placement, rate in zip(PLACEMENTS, rates, strict=True):
            print(f"  {algo:7}{placement:22}{rate:8,.0f}  {rate / rates[0]:5.2f} of one process")
    memory, workers = memory_per_worker(64)
    print(f"memory per worker, with {workers} of them: {memory / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
