"""What `fabriclab availability` costs. It fails if a month of 1,024 xPUs is over its budget of CPU time.

With the argument `large` it also runs 54 days of two fabrics of about 16,000.
"""

import sys

from whole_command import cost_of

MONTH = "--set shape.xpus=1024"
LARGE = "--spare-servers 48 --days 54"
# The words of each command, and its budget in seconds.
MONTHS = [
    (f"dgx-h100 {MONTH}", 120),
    (f"dgx-h100 {MONTH} --spare-servers 2", 120),
    (f"hpn-servers {MONTH}", 120),
    (f"hpn-servers {MONTH} --spare-servers 2", 120),
    *((f"{name} {MONTH} --spares 16", 120) for name in ("hpn-servers", "hpn", "infiniband", "rocev2", "uec")),
]
LARGE_FABRICS = [(f"dgx-h100 --set shape.xpus=16384 {LARGE}", 1200), (f"hpn-pod {LARGE}", 1200)]


def main():
    print("| `fabriclab availability` | Failures a seed | States timed | CPU time | Peak memory |")
    print("|" + " --- |" * 5)
    is_within = True
    for words, budget in MONTHS + (LARGE_FABRICS if "large" in sys.argv else []):
        cost = cost_of(words, name="availability")
        row = cost.result["rows"][0]
        cells = [
            f"`{words}`",
            f"{row['failures']:.0f}",
            str(row["states_timed"]),
            f"{cost.cpu:.0f} s of {budget}",
            f"{cost.largest / 1e9:.2f} GB",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        is_within &= cost.cpu <= budget
    if not is_within:
        sys.exit("a command is over its budget")


if __name__ == "__main__":
    main()
