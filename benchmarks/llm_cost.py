"""What a training step of real size costs at `flow`. It fails if one is over its budget of CPU time."""

import sys

from whole_command import cost_of

LLAMA_70B = "model=llama3-70b tp=8 pp=4 dp=16 global_batch=128"
LLAMA_405B = "model=llama3-405b tp=8 pp=16 vp=8 zero=1 global_batch=1920"
# The topology with its flags, the parameters, and the budget in seconds.
CASES = [
    ("dgx-h100 --set shape.xpus=512", LLAMA_70B, 30),
    ("dgx-h100 --set shape.xpus=512 --fault kill=tor0,at=1s", LLAMA_70B, 30),
    (
        "dgx-h100 --set shape.xpus=2048",
        "model=deepseek-v3 pp=16 ep=64 zero=1 recompute=full global_batch=15360",
        30,
    ),
    ("hpn-pod", LLAMA_405B, 300),
    ("hpn-pod --fault kill=tor0,at=1s", LLAMA_405B, 300),
]


def main():
    print("| Topology | Parameters | The step | CPU time | Peak memory |\n|" + " --- |" * 5)
    is_within = True
    for fabric, params, budget in CASES:
        flags = " ".join(f"--param {each}" for each in params.split())
        cost = cost_of(f"{fabric} --workload llm {flags} --fidelity flow")
        cells = [
            f"`{fabric}`",
            f"`{params}`",
            f"{cost.result['time_us'] / 1e6:.2f} s",
            f"{cost.cpu:.0f} s of {budget}",
            f"{cost.largest / 1e9:.2f} GB",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        is_within &= cost.cpu <= budget
    if not is_within:
        sys.exit("a step is over its budget")


if __name__ == "__main__":
    main()
