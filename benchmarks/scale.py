"""How time and memory grow, and what the largest runs cost. Name `growth` or `largest` for one part."""

import sys

from whole_command import cost_of

MIB = 2**20
# xPUs, bytes and iterations, before and after.
TENFOLD = {
    "bytes": ((8, 4 * MIB, 1), (8, 40 * MIB, 1)),
    "iterations": ((8, MIB, 4), (8, MIB, 40)),
    "xPUs, from 8": ((8, MIB, 4), (80, MIB, 4)),
    "xPUs, from 50": ((50, MIB // 2, 1), (500, MIB // 2, 1)),
}
LARGEST = [
    "upn512-512 --size 64KiB --algo switch",
    "upn512-512 --set shape.xpus=1024 --size 256KiB --workers auto",
    "hpn-15360 --set shape.xpus=1024 --size 256KiB --workers auto",
]


def allreduce(xpus, size, iters):
    return cost_of(f"upn512 --algo switch --workers 0 --set shape.xpus={xpus} --size {size} --iters {iters}")


def growth():
    idle = allreduce(8, 4, 1)
    print(
        "| Ten times the | Command | Run alone | Memory above idle, in tensors |\n| --- | --- | --- | --- |"
    )
    for what, jobs in TENFOLD.items():
        # The quickest of three, since whatever else the machine does only adds time.
        rounds = [[allreduce(*job) for job in jobs] for _ in range(3)]
        costs = [min(each, key=lambda cost: cost.wall) for each in zip(*rounds, strict=True)]
        small, large = costs
        tensors = (xpus * size for xpus, size, _ in jobs)
        held = (
            f"{(cost.largest - idle.largest) / each:.1f}" for cost, each in zip(costs, tensors, strict=True)
        )
        ratios = f"{large.wall / small.wall:.1f}x | {large.result['wall_s'] / small.result['wall_s']:.1f}x"
        print(f"| {what} | {ratios} | {', then '.join(held)} |", flush=True)


def largest():
    print("| `fabriclab run` | Workers | Wall time | Memory |\n| --- | --- | --- | --- |")
    for words in LARGEST:
        cost = cost_of(words)
        figures = f"{cost.result['processes']:,} | {cost.wall:.0f} s | {cost.in_all / 1e9:.1f} GB"
        print(f"| `{words}` | {figures} |", flush=True)


if __name__ == "__main__":
    for part in (growth, largest):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
