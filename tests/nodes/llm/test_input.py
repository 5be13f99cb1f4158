"""Models and layouts as users give them, and the workload with the rest of fabriclab."""

import json
import random
import re

import pytest
from msgspec.structs import replace
from ruamel.yaml import YAML

import fabriclab
from fabriclab.api.listener import Listener
from fabriclab.api.running import plan_run
from fabriclab.nodes.llm.model import parse_model
from fabriclab.numerics import values
from fabriclab.orchestrator.cluster.authorization import checked_jobs
from fabriclab.orchestrator.files.model_config import read_model_config
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.nodes.llm.support import GPT, MOE, run
from tests.support import cli, write

TOPOLOGY = load_topology({"shape": {"kind": "single-tier", "xpus": 64}})
LLAMA = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "vocab_size": 128256,
}
DEEPSEEK = {
    **LLAMA,
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "num_hidden_layers": 61,
    "num_key_value_heads": 128,
    "vocab_size": 129280,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "first_k_dense_replace": 3,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
MIXTRAL = {**LLAMA, "vocab_size": 32000, "num_local_experts": 8, "num_experts_per_tok": 2}
LLAMA4_SCOUT = {
    "intermediate_size": 8192,
    "num_key_value_heads": 8,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
    "vocab_size": 202048,
}
GPT3 = {
    "model_type": "gpt2",
    "n_embd": 12288,
    "n_head": 96,
    "n_layer": 96,
    "n_inner": None,
    "vocab_size": 51200,
}


def job_of(**params):
    return build_job_set({"workload": "llm", "params": params}, TOPOLOGY, str)


@pytest.mark.parametrize(
    ("params", "problem"),
    [
        ({"model": "llama3-70b", "tp": 6}, "tp=6 does not divide 64 heads.*; use (tp=4 or tp=8)"),
        ({"model": "llama3-70b", "pp": 7}, "pp=7 does not divide 80 layers; use (pp=8 or pp=4)"),
        (
            {"model": "llama3-70b", "pp": 4, "vp": 3},
            "pp=4 x vp=3 does not divide 80 layers; use (vp=2 or vp=4)",
        ),
        ({"model": {**GPT, "layers": 14}, "pp": 4}, "; use (pp=2 or end_layers=2)"),
        ({"model": "deepseek-v3", "pp": 5}, "; use (pp=4 or pp=8)"),
        ({"model": GPT, "vp": 2}, "interleaves the stages of a pipeline; use (vp=1)"),
        ({"model": GPT, "cp": 3, "dp": 1}, "cp=3 does not divide seq=128; use (cp=2 or cp=4)"),
        ({"tp": 4, "seq": 30, "sequence_parallel": True}, "; use (seq=28 or seq=32)"),
        ({"model": MOE, "ep": 3}, "; use (ep=2 or ep=4)"),
        ({"ep": 2}, "needs a model with experts; use (ep=1)"),
        ({"global_batch": 100}, "; use (global_batch=128 or global_batch=64)"),
        ({"pp": 2, "vp": 2, "global_batch": 96}, "; use (global_batch=64 or global_batch=128)"),
        ({"tp": 8, "dp": 16}, "128 ranks, and the job has 64 xPUs; use (dp=8), or .*shape.xpus=128"),
        ({"model": "llama3-70b", "pp": 5}, "does not divide the job's 64 xPUs; use (dp=12) to run on 60"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused_with_those_that_do(params, problem):
    with pytest.raises(fabriclab.ConfigError, match=problem) as refusal:
        job_of(**params)
    for key, value in re.findall(r"(\w+)=(\d+)", re.search(problem, str(refusal.value))[1]):
        job_of(**params | {key: int(value)})


def test_every_layout_that_a_refusal_offers_is_accepted():
    draw = random.Random(1)
    offered = []
    for _ in range(60):
        params = {"model": draw.choice([GPT, MOE])}
        for key in draw.sample(["tp", "pp", "dp", "cp", "ep", "vp", "micro_batch", "global_batch"], 4):
            params[key] = draw.choice([2, 3, 4, 7, 8, 16])
        try:
            job_of(**params)
        except fabriclab.ConfigError as error:
            remedy = str(error).split("; use ")[1].split(", or enlarge")[0]
            for offer in remedy.split(" or "):
                job_of(**params | {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", offer)})
                offered.append(offer)
    assert sum(" with " in offer for offer in offered) > 20


@pytest.mark.parametrize(
    ("params", "problem"),
    [
        ({"model": "llama3-70"}, "did you mean 'llama3-70b'"),
        ({"model": {"layers": 2}}, "lacks hidden, heads, ffn, vocab"),
        ({"model": {**GPT, "layer": 2}}, "did you mean 'layers'"),
        ({"model": {**GPT, "top_k": 2}}, "top_k: has no meaning without experts"),
        ({"model": {**GPT, "heads": 7}}, "give head_size"),
        ({"model": "nowhere/config.json"}, "nowhere/config.json: "),
        ({"model": "meta-llama/Llama-3.1-8B"}, "nothing is downloaded"),
        ({"zero": 4}, "zero: expected a whole number from 0 to 3"),
        ({"recompute": "ful"}, "did you mean 'full'"),
        ({"tflops": 0}, "tflops: .* out of range"),
        ({"model": "llama3-405b", "tflops": 0.001}, "would compute for .* days"),
        ({"tp": 3, "globalbatch": 8}, "no parameter 'globalbatch'"),
        ({"global_batch": 2**23}, "lower global_batch"),
    ],
)
def test_bad_parameters(params, problem):
    with pytest.raises(fabriclab.ConfigError, match=problem):
        job_of(**params)


@pytest.mark.parametrize(
    ("model", "pp", "layers"),
    [
        ("llama3-405b", 16, [7, *[8] * 14, 7]),
        ("llama3-405b", 2, [63, 63]),
        ("deepseek-v3", 16, [3, *[4] * 14, 2]),
    ],
)
def test_the_ends_of_a_pipeline_may_have_fewer_layers(model, pp, layers):
    program = job_of(model=model, pp=pp).lone_program
    assert [len(program.layout.layers_of(chunk, program.model)) for chunk in range(pp)] == layers


def test_a_real_model_is_refused_where_its_bytes_would_take_hours():
    with pytest.raises(fabriclab.ConfigError, match=r"may move 16 GiB with real bytes; use fidelity=.flow"):
        run(model="llama3-8b", tp=8, fidelity="full")


def test_a_step_that_takes_minutes_with_frames_is_announced_and_one_of_hours_is_refused():
    remarks = []
    listener = Listener()
    listener.on_remark = remarks.append
    options = {"workload": "llm", "fidelity": "timing", "set": {"transport.burst": "auto"}}
    plan_run("plain", options | {"params": {"model": "llama3-8b", "zero": 3}}, listener, usual_workers=0)
    assert re.fullmatch(r'a step moves .* may take minutes.*fidelity="flow"', *remarks)
    # Bursts would be refused too, so they are not offered.
    with pytest.raises(fabriclab.ConfigError, match='would take hours; use fidelity="flow"'):
        run(model="llama3-405b", zero=3, global_batch=64, fidelity="timing")


def test_the_topology_supplies_tflops_and_the_job_takes_only_the_xpus_that_it_needs():
    options = {"set": {"xpu.tflops": "2PFLOPS"}, "workload": "llm", "fidelity": "flow"}
    result = fabriclab.run("plain", params={"tp": 2, "dp": 3}, **options)
    assert (len(result.ranks), result.jobs[0].llm.tflops) == (6, 2000)


@pytest.mark.parametrize(
    ("config", "name"),
    [(LLAMA, "llama3-8b"), (DEEPSEEK, "deepseek-v3"), (MIXTRAL, "mixtral-8x7b"), (GPT3, "gpt3-175b")],
)
def test_a_config_gives_the_bundled_model(config, name, tmp_path):
    # It is saved as Notepad saves it.
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2), "utf-16", newline="\r\n")
    bundled = parse_model(name)
    read = parse_model(read_model_config(tmp_path))
    assert replace(read, name=name, seq=bundled.seq, end_layers=bundled.end_layers) == bundled


# The counts are those of the models that Hugging Face's transformers builds. Ours have no biases.
@pytest.mark.parametrize(
    ("family", "layers", "hidden", "heads", "keys", "parameters"),
    [
        ("gemma3_text", 26, 2304, None, {"intermediate_size": 9216}, 2_628_658_432),
        ("llama4_text", 48, 5120, 40, LLAMA4_SCOUT, 107_769_861_120),
        ("falcon", 32, 4544, 71, {"vocab_size": 65024}, 6_921_720_704),
        ("gpt_neox", 44, 6144, 64, {"vocab_size": 50432, "intermediate_size": 24576}, 20_554_567_680),
    ],
)
def test_what_a_family_leaves_unsaid(family, layers, hidden, heads, keys, parameters, tmp_path):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    config = {"model_type": "pictures", "text_config": {"model_type": family, **sizes, **keys}}
    model = parse_model(read_model_config(write(tmp_path, "m.json", json.dumps(config))))
    assert model.parameters == pytest.approx(parameters, rel=0.0003)


def test_an_unknown_family_is_refused_with_a_mapping_that_runs(tmp_path):
    config = write(tmp_path, "m.json", json.dumps({**LLAMA, "model_type": "bamba"}))
    with pytest.raises(
        fabriclab.ConfigError, match="model_type: the layers of 'bamba' are not known"
    ) as error:
        job_of(model=config)
    mapping = YAML(typ="safe").load(str(error.value).split("the mapping ")[1])
    assert parse_model(mapping).parameters == parse_model("llama3-8b").parameters


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{\n"n_layer": 2,\n}', r"m.json:3: is not JSON"),
        ("[]", "m.json:1: expected keys"),
        ('{"n_layer": 2}', "hidden_size: is missing"),
        (json.dumps({**LLAMA, "hidden_size": "big"}, indent=0), "m.json:4: hidden_size: expected a whole"),
        (
            json.dumps({**LLAMA, "is_encoder_decoder": True}),
            "is_encoder_decoder: such layers are not modelled",
        ),
        (json.dumps({**LLAMA, "intermediate_size": None}), "intermediate_size: is missing"),
        (json.dumps({**LLAMA, "num_key_value_heads": 5}), "m.json: kv_heads: 5 does not divide"),
    ],
)
def test_a_bad_config(text, problem, tmp_path):
    with pytest.raises(fabriclab.ConfigError, match=problem):
        job_of(model=write(tmp_path, "m.json", text))


def test_a_run_folder_needs_no_config_and_its_report_has_the_step(tmp_path):
    config = write(tmp_path, "<b>.json", json.dumps({**LLAMA, "num_hidden_layers": 2}))
    jobs = "{fidelity: flow, jobs: [{name: a, workload: llm, params: {model: <b>.json, tp: 4}}]}"
    fabriclab.run("plain", job=write(tmp_path, "jobs.yaml", jobs), out=tmp_path / "several")
    run(model=config, tp=8, options={"out": tmp_path / "lone"})
    config.unlink()
    assert fabriclab.replay(tmp_path / "several").ok and fabriclab.replay(tmp_path / "lone").ok
    fabriclab.report(tmp_path / "lone")
    page = (tmp_path / "lone" / "report.html").read_text()
    assert "exposed tp" in page and "llm (&lt;b&gt;" in page


def test_a_cluster_opens_no_config(tmp_path):
    config = write(tmp_path, "m.json", json.dumps(LLAMA))
    job_set = job_of(model=config, tp=2, dp=2)
    assert checked_jobs(job_set, TOPOLOGY) == job_set
    naming_it = replace(job_set.jobs[0], params=values.pack({"Model": str(config)}))
    with pytest.raises(fabriclab.ConfigError, match="opens no file"):
        checked_jobs(replace(job_set, jobs=[naming_it]), TOPOLOGY)


def test_a_sweep_of_layouts_goes_on_past_one_that_does_not_divide():
    options = {
        "workload": "llm",
        "params": {"model": GPT},
        "fidelity": "flow",
        "cores": 1,
        "set": {"xpu.price": 10},
    }
    result = fabriclab.compare("rocev2", sweep={"param.tp": [2, 3, 4]}, **options)
    assert result.ok and [row.llm.dp for row in result.rows] == [4, 2]
    assert "skipped rocev2 param.tp=3: params: tp=3 does not divide" in str(result)
    for row in result.rows:
        assert row.cost_us_per_step_with_xpus == pytest.approx((row.cost + 8 * 10) * row.step_us)
    assert "tokens_per_s" in result.to_csv().splitlines()[0]
    with pytest.raises(fabriclab.ConfigError, match="tp=3 does not divide"):
        fabriclab.compare("rocev2", sweep={"param.tp": [3, 5]}, **options)


@pytest.mark.slow
def test_the_command():
    model = "model={layers: 2, hidden: 64, heads: 4, ffn: 64, vocab: 64, gated: false}"
    words = ["run", "plain", "--workload", "llm", "--param", model, "--fidelity", "flow", "--param"]
    done = cli(*words, "pp=2")
    assert re.search(
        r"(?m)^step .* tokens/s.*\n  compute .*\n  uneven .*\n  bubble .*\n  pp .*\n  dp ", done.stdout
    )
    refused = cli(*words, "pp=3")
    assert (refused.returncode, refused.stdout, len(refused.stderr.splitlines())) == (2, "", 1)
