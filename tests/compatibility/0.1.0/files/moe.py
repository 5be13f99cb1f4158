"""A mixture-of-experts layer: each token visits its two best experts, wherever they live.

fabriclab run upn512 --program examples/moe.py --param compress=fp8
"""

import numpy as np

TOKENS, HIDDEN, EXPERTS, TOP_K = 16, 128, 12, 2

# Every rank builds the same model, and uses only its own experts.
model = np.random.default_rng(0)
GATE = model.normal(0, HIDDEN**-0.5, (HIDDEN, EXPERTS)).astype(np.float32)
MATRICES = model.normal(0, HIDDEN**-0.5, (EXPERTS, HIDDEN, HIDDEN)).astype(np.float32)


def route(tokens):
    scores = tokens @ GATE
    experts = np.argsort(-scores, axis=1)[:, :TOP_K]
    weights = np.exp(np.take_along_axis(scores, experts, axis=1))
    return experts, weights / weights.sum(axis=1, keepdims=True)


async def main(xpu):
    tokens = xpu.rng.standard_normal((TOKENS, HIDDEN), np.float32)
    experts, weights = route(tokens)

    got = await xpu.dispatch(tokens, experts, EXPERTS, compress=xpu.params.get("compress"))
    outputs = np.empty_like(got.tokens)
    for expert in np.unique(got.experts):
        rows = got.experts == expert
        outputs[rows] = np.tanh(got.tokens[rows] @ MATRICES[expert])
    await xpu.compute(f"{50 * len(outputs)}ns")

    return {"input": tokens, "output": await xpu.combine(outputs, got, weights)}
