"""FLOPs, bytes and the bubble against the formulas of the Megatron-LM and ZeRO papers."""

import pytest

from fabriclab.nodes.llm.model import parse_model
from tests.nodes.llm.support import GPT, MOE, PARAMETERS, H, L, S, V, run, step

BF16 = 2
# Its output layer is so small that all stages are alike.
EVEN = {**GPT, "vocab": 1}


@pytest.mark.parametrize(
    ("name", "published", "within"),
    [
        # The first four are what Hugging Face counts in the checkpoints.
        ("llama3-8b", 8_030_261_248, 0),
        ("llama3-70b", 70_553_706_496, 0),
        ("llama3-405b", 405_853_388_800, 0),
        ("mixtral-8x7b", 46_702_792_704, 0),
        ("gpt3-175b", 174.6e9, 0.001),
        ("deepseek-v3", 671e9, 0.001),
    ],
)
def test_bundled_models_have_their_published_parameters(name, published, within):
    assert parse_model(name).parameters == pytest.approx(published, rel=within, abs=0)


@pytest.mark.parametrize(
    ("recompute", "flops_per_token"),
    [
        ("none", 72 * L * H**2 * (1 + S / (6 * H) + V / (12 * H * L))),
        ("selective", 72 * L * H**2 * (1 + 2 * S / (9 * H) + V / (12 * H * L))),
        ("full", 96 * L * H**2 * (1 + S / (6 * H) + V / (16 * H * L))),
    ],
)
def test_computing_is_flops_over_tflops(recompute, flops_per_token):
    llm = step(tp=2, pp=2, cp=2, global_batch=4, recompute=recompute, tflops=3)
    assert llm.compute_us == pytest.approx(4 * S * flops_per_token / 8 / 3e6, rel=1e-6)
    assert llm.tokens_per_s == pytest.approx(4 * S / (llm.step_us / 1e6))


def test_a_token_passes_only_the_experts_that_it_chooses():
    per_token = 6 * (L * (4 * H**2 + 2 * 8 * H**2 + 8 * H) + V * H) + 12 * L * S * H
    assert step(model=MOE, ep=4).compute_us == pytest.approx(S * per_token / 1e6, rel=1e-6)


# Rings in one switch send exactly these bytes, so the wires must have carried them too.
@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"tp": 8, "global_batch": 3}, {"tp": 3 * L * 8 * S * H * 7 / 8}),
        ({"tp": 8, "sequence_parallel": False, "micro_batch": 2}, {"tp": L * 8 * 2 * S * H * 7 / 8}),
        ({"tp": 8, "recompute": "full"}, {"tp": L * 12 * S * H * 7 / 8}),
        ({"pp": 8, "global_batch": 5}, {"pp": 2 * 5 * S * H * 7 / 8}),
        ({"pp": 2, "vp": 4, "dp": 1, "global_batch": 4}, {"pp": 2 * 4 * S * H * 7 / 2}),
        ({"pp": 4, "tp": 2, "global_batch": 1}, {"pp": 2 * S * H / 2 * 3 / 4, "tp": L / 4 * 8 * S * H / 2}),
        ({"zero": 0, "global_batch": 24}, {"dp": 2 * PARAMETERS * 7 / 8}),
        ({"zero": 1, "global_batch": 24}, {"dp": 2 * PARAMETERS * 7 / 8}),
        ({"zero": 2, "global_batch": 24}, {"dp": (3 + 1) * PARAMETERS * 7 / 8}),
        ({"zero": 3, "global_batch": 24}, {"dp": 3 * 3 * PARAMETERS * 7 / 8}),
        ({"cp": 8}, {"cp": L * 3 * 2 * S * H * 7 / 8, "dp": 2 * PARAMETERS * 7 / 8}),
        (
            {"model": MOE, "ep": 8},
            {"ep": L * 4 * 2 * S * H * 7 / 8, "dp": 2 * (PARAMETERS + L * (8 * H - 8 * H**2)) * 7 / 8},
        ),
    ],
)
def test_the_bytes_of_each_kind(params, expected):
    result = run(options={"algo": "ring"}, **params)
    llm = result.jobs[0].llm
    sent = {kind: size for kind, size in llm.bytes.items() if size}
    assert sent == pytest.approx({kind: BF16 * elements for kind, elements in expected.items()})
    # Each byte crosses two cables, with headers and acknowledgements.
    on_wires = 2 * len(result.ranks) * BF16 * sum(expected.values())
    assert 1 < result.counters.wire_bytes / on_wires < 1.05


@pytest.mark.parametrize(
    ("pp", "vp", "m"), [(8, 1, 8), (4, 1, 2), (2, 1, 1), (4, 2, 4), (2, 4, 6), (4, 2, 12)]
)
def test_the_bubble(pp, vp, m):
    result = run(xpus=pp, model=EVEN, pp=pp, vp=vp, global_batch=m, tflops=0.01)
    llm = result.jobs[0].llm
    bubble = (pp - 1) / (vp * m) * llm.compute_us
    assert llm.bubble_us == pytest.approx(bubble, rel=0.002)
    # The computing is so slow that the network hardly counts, so the run itself must show that bubble.
    assert result.time_us == pytest.approx(llm.compute_us + bubble, rel=0.002)


def test_the_parts_add_up_to_the_step_which_is_the_job():
    result = run(xpus=16, model=MOE, tp=2, pp=2, vp=2, cp=2, ep=2, zero=1, global_batch=8, tflops=300)
    llm = result.jobs[0].llm
    assert all(llm.exposed_us.values())
    parts = llm.compute_us + llm.imbalance_us + llm.bubble_us + sum(llm.exposed_us.values())
    assert parts == pytest.approx(llm.step_us)
    assert result.time_us == llm.step_us == result.steps_us[0]


def test_gradients_overlap_the_backward_pass():
    """Only the allreduces of the first layer and of the embedding come after it."""
    llm = step(model={**GPT, "hidden": 4096, "ffn": 16384}, options={"algo": "ring"})
    last_buckets = BF16 * (12 * 4096**2 + V * 4096) * 2 * 7 / 8
    assert llm.exposed_us.dp == pytest.approx(last_buckets / (400e3 / 8), rel=0.05)


def test_keys_and_values_hide_behind_attention_while_it_is_the_slower():
    assert step(cp=8, tflops=0.001).exposed_us.cp == 0
    assert step(cp=8, tflops=1000).exposed_us.cp > 0


@pytest.mark.slow
@pytest.mark.parametrize("micro_batch", [6, 1])
def test_a_tenfold_slower_network_under_mpt_7b_on_512_gpus(micro_batch):
    """FSDP moves each block once forward and twice backward, and prefetches one block.

    So each pass takes the longer of its computing and its traffic, and what cannot overlap at its two ends.
    """
    mpt = {
        "layers": 32,
        "hidden": 4096,
        "heads": 32,
        "ffn": 16384,
        "vocab": 50368,
        "gated": False,
        "tied": True,
    }
    tokens = micro_batch * 2048
    layer = 12 * 4096**2
    embedding = 50368 * 4096
    forward = tokens * (2 * layer + 4 * 2048 * 4096) / 460e6
    output = tokens * 2 * embedding / 460e6

    def closed_form(gbps):
        # A server's eight NICs take in what the other 63 have.
        move_layer, move_embedding = (BF16 * each * 63 / 64 / (gbps * 1e3) for each in (layer, embedding))
        ahead = move_embedding + move_layer + 31 * max(forward, move_layer) + forward + output
        back = max(2 * output, move_layer) + 31 * 2 * max(forward, move_layer)
        return ahead + back + max(2 * forward, move_embedding) + move_layer + move_embedding

    params = {"model": mpt, "zero": 3, "seq": 2048, "micro_batch": micro_batch, "tflops": 460}
    usual, slow = (
        run("dgx-h100", 512, keys={"links.rate": f"{gbps}Gbps"}, **params).time_us for gbps in (400, 40)
    )
    assert slow == pytest.approx(closed_form(40), rel=0.1)
    assert slow - usual == pytest.approx(closed_form(40) - closed_form(400), rel=0.15)


def test_the_memory_of_each_level_of_zero():
    """The ZeRO paper's figure 1, and the activations of Korthikanti and others less dropout's masks."""
    activations = L * 32 * S * H
    for zero, per_parameter in enumerate([16, 4 + 12 / 8, 2 + 14 / 8, 16 / 8]):
        assert step(zero=zero).memory_bytes == per_parameter * PARAMETERS + activations
    assert step(recompute="full").memory_bytes == 16 * PARAMETERS + L * 2 * S * H


@pytest.mark.parametrize(
    ("bytes_per_parameter", "remedy"),
    [(8, {"zero": 1}), (4, {"zero": 3}), (2.5, {"zero": 3, "recompute": "full"})],
)
def test_a_model_that_cannot_fit_is_told_what_would(bytes_per_parameter, remedy):
    keys = {"xpu.memory": int(bytes_per_parameter * PARAMETERS)}
    words = " and ".join(f"{key}={value}" for key, value in remedy.items())
    with pytest.warns(Warning, match=f"cannot fit in memory.*use {words},"):
        assert step(keys=keys).fits is False
    result = run(keys=keys, **remedy)
    assert result.jobs[0].llm.fits and not result.warnings


def test_a_model_that_nothing_makes_fit():
    with pytest.warns(Warning, match="not enough, so use more xPUs"):
        step(keys={"xpu.memory": PARAMETERS})
