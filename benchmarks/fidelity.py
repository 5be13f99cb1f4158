"""What real sizes cost at the cheaper fidelities, and how that compares with `full`.

Name cases to run only those. `--tiny` shrinks every job, to try the script itself.
"""

import argparse
import sys
from typing import NamedTuple

from whole_command import cost_of

MEMORY_BUDGET = 4e9


class Case(NamedTuple):
    command: str
    words: str
    fidelity: str
    # In seconds of CPU time.
    budget: int
    # These end the command: for the real size, and for the largest job that `full` runs in the same memory.
    real: str
    common: str
    tiny: str


CASES = {
    "dgx": Case(
        command="run",
        words="dgx-h100 --set transport.burst=auto",
        fidelity="timing",
        budget=20,
        real="--size 1GiB",
        common="--size 32MiB",
        tiny="--size 64KiB",
    ),
    "upn512": Case(
        command="run",
        words="upn512-512 --set transport.burst=auto",
        fidelity="timing",
        budget=60,
        real="--size 1GiB",
        common="--size 1MiB",
        tiny="--set shape.xpus=8 --size 64KiB",
    ),
    "pod": Case(
        command="run",
        words="hpn-pod",
        fidelity="flow",
        budget=120,
        real="--size 1GiB",
        common="--set shape.xpus=2048 --size 256KiB",
        tiny="--set shape.xpus=16 --size 64KiB",
    ),
    "alltoall": Case(
        command="run",
        words="dgx-h100 --collective alltoall",
        fidelity="flow",
        budget=60,
        real="--set shape.xpus=1024 --size 1GiB",
        common="--set shape.xpus=256 --size 2MiB",
        tiny="--size 64KiB",
    ),
    "sweep": Case(
        command="bench",
        words="allreduce dgx-h100 -b 8 -f 2",
        fidelity="flow",
        budget=10,
        real="-g 128 -e 8G",
        common="-g 128 -e 4M -n 1 -w 0",
        tiny="-g 16 -e 32 -n 1 -w 0",
    ),
}


def cost(case, ending, fidelity):
    return cost_of(f"{case.words} {ending} --fidelity {fidelity} --workers 0", case.command)


def measure(case):
    """Prints the case's row, and says whether it kept to its budgets."""
    real = cost(case, case.real, case.fidelity)
    cheap = cost(case, case.common, case.fidelity)
    full = cost(case, case.common, "full")
    cells = [
        f"`{case.command} {case.words} {case.real}`",
        f"`{case.fidelity}`",
        f"{real.cpu:.1f} s of {case.budget}",
        f"{real.largest / 1e9:.2f} GB",
        f"`{case.common}`",
        f"{cheap.cpu / full.cpu:.1%} of {full.cpu:.0f} s",
        f"{cheap.largest / full.largest:.1%} of {full.largest / 1e9:.2f} GB",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return real.cpu <= case.budget and real.largest <= MEMORY_BUDGET


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--tiny", action="store_true")
    asked = parser.parse_args()
    if unknown := set(asked.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}; use {', '.join(CASES)}")
    print("| `fabriclab` | Fidelity | CPU time | Peak memory | Common job | Time to `full` | Memory to it |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    over = []
    for name in asked.cases or CASES:
        case = CASES[name]
        if asked.tiny:
            case = case._replace(real=case.tiny, common=case.tiny)
        if not measure(case):
            over.append(name)
    if over:
        sys.exit(f"over budget: {', '.join(over)}")


if __name__ == "__main__":
    main()
