"""How far `transport.burst=auto` is from frame by frame, and how much faster."""

import time

import fabriclab

CASES = [
    ("plain", "allreduce", "switch", "8MiB"),
    ("plain", "allreduce", "ring", "16MiB"),
    ("plain", "alltoall", "direct", "16MiB"),
    ("upn512", "allreduce", "switch", "32MiB"),
    ("upn512", "reduce_scatter", "ring", "32MiB"),
    ("nvlink", "allreduce", "switch", "32MiB"),
    ("infiniband", "allreduce", "switch", "16MiB"),
    ("infiniband", "allgather", "ring", "32MiB"),
    ("rocev2", "allreduce", "ring", "16MiB"),
    ("uec", "allreduce", "ring", "16MiB"),
    ("uec", "alltoall", "direct", "16MiB"),
    ("torus", "alltoall", "direct", "16MiB"),
    ("rocev2", "incast", None, "4MiB"),
    ("uec", "incast", None, "4MiB"),
]


def measure(topology, name, algo, size):
    """The share by which the time is off, and the ratio of the CPU times. A workload has no `algo`."""
    job = {"collective": name, "algo": algo} if algo else {"workload": name}

    def times(burst):
        start = time.process_time()
        result = fabriclab.run(topology, size=size, set={"transport.burst": burst}, workers=0, **job)
        return result.time_us, time.process_time() - start

    exact_us, exact_cpu = times(1)
    burst_us, burst_cpu = times("auto")
    return burst_us / exact_us - 1, exact_cpu / burst_cpu


if __name__ == "__main__":
    print("| Topology | Job | Time against exact | Faster |\n| --- | --- | --- | --- |")
    for topology, name, algo, size in CASES:
        error, speed_up = measure(topology, name, algo, size)
        job = f"{name} by `{algo}`" if algo else name
        print(f"| `{topology}` | {job}, {size} | {error:+.1%} | {speed_up:.1f}x |", flush=True)
