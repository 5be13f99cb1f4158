"""Models and runs that the tests of the `llm` workload share."""

import fabriclab

L, H, V, S = 8, 256, 512, 128
GPT = {"layers": L, "hidden": H, "heads": 8, "ffn": 4 * H, "vocab": V, "gated": False, "seq": S}
# 12 H^2 weights and two norms in each layer, two embeddings, and the last norm.
PARAMETERS = L * (12 * H**2 + 2 * H) + 2 * V * H + H
MOE = {**GPT, "experts": 8, "top_k": 2}
SMALL = {"layers": 4, "hidden": 16, "heads": 4, "ffn": 32, "vocab": 32, "seq": 16}


def run(topology="plain", xpus=8, *, keys=(), options=(), fidelity="flow", **params):
    keys = {"shape.xpus": xpus, **dict(keys)}
    params = {"model": GPT, "tflops": 1} | params
    return fabriclab.run(
        topology, set=keys, workload="llm", params=params, fidelity=fidelity, workers=0, **dict(options)
    )


def step(*arguments, **params):
    return run(*arguments, **params).jobs[0].llm
