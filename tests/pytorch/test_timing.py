"""Scripts at fidelity timing."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import fabriclab
from benchmarks import llama_step
from tests.support import ROOT, cli, write

pytestmark = [pytest.mark.torch, pytest.mark.timeout(400)]

SCRIPTS = Path(__file__).parent / "scripts"
TRAINED = b"PK\0trained weights"
CHECKPOINTS = "old0.pt", "old1.pt", "nameless0", "nameless1", "trained/.metadata", "trained/__1_0.distcp"


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blanks")
    (folder / "trained").mkdir()
    for name in CHECKPOINTS:
        (folder / name).write_bytes(TRAINED)
    for rank in range(2):
        (folder / f"log{rank}.txt").write_text("old")
    words = "torchrun", "upn512", "--nproc-per-node=2", "--fidelity=timing", SCRIPTS / "blanks.py"
    done = cli(*words, cwd=folder)
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return SimpleNamespace(ranks=ranks, folder=folder, done=done)


def test_the_output_claims_no_check_and_no_values(seen):
    assert "no data was verified" in seen.done.stdout.splitlines()[0]
    assert "losses and other values are meaningless" in seen.done.stdout


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("printed", [1.0, "1.00", "tensor(<no data>, size=(2, 3))", [1.0, 1.0], 1.0]),
        ("health_checks", [[True] * 4, [False] * 5]),
        ("optimiser_steps", [[3, 2**16]] * 3),
        ("objects", [[0, 2**20], [1, 2**20]]),
        ("small_calls", [3 + 4, 0.5 + 1.5, True, [7, 7]]),
        ("experts", [[4096 * 2 // 8] * 8, [4096 * 2, 128], [4096 // 4, 128]]),
        ("counts_beside_a_loss", [200, 200]),
        ("small_zeros", [True, 3]),
        ("uninitialised", 0),
        ("elsewhere", [True] * 3),
    ],
)
def test_what_steers_a_script_is_right(seen, name, expected):
    assert [found[name] for found in seen.ranks] == [expected] * 2


def test_a_large_broadcast_leaves_its_root_with_data_and_gives_others_none(seen):
    assert [found["large_calls"] for found in seen.ranks] == [[False, True], [True, True]]


def test_a_terabyte_takes_no_memory_and_a_loader_still_forks(seen):
    for rank, found in enumerate(seen.ranks):
        assert found["terabyte"] == [2**40, True, [rank, rank + 2, rank + 4]]
        assert found["peak"] < 2**30


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("masked_by_a_blank", "NoData: aten::index.*mask's data decides the shape.*--fidelity full"),
        ("nonzero_of_a_blank", "NoData: aten::nonzero.*data decides the shape"),
        ("integers_of_a_blank", "NoData: the script reads 2 integers"),
        ("large_objects", "NoData: the script reads .* integers.*--fidelity full"),
        ("wrong_shapes", r"RuntimeError: .*\[2, 3\].*\[4, 5\]"),
        ("removing_a_checkpoint", "StaleCheckpoint: a run at --fidelity timing may not change or remove"),
    ],
)
def test_what_needs_data_is_loud(seen, name, error):
    assert re.match(error, seen.ranks[0][name])


def test_one_made_up_integer_is_warned_of_with_its_line(seen):
    lines = (SCRIPTS / "blanks.py").read_text().splitlines()
    line = 1 + lines.index("    return blank(1).long().item()")
    assert f"blanks.py:{line} reads an integer that has no data" in seen.done.stderr


def test_sending_made_up_integers_is_warned_of(seen):
    assert seen.done.stderr.count("sends integers that have no data") == 1


def test_real_checkpoints_are_left_alone_and_blank_ones_pass_for_none(seen):
    import torch

    assert [found["checkpoints"] for found in seen.ranks] == [True, True]
    for name in CHECKPOINTS:
        assert (seen.folder / name).read_bytes() == TRAINED
        assert f"{name} is left as it was" in seen.done.stderr
    assert (seen.folder / "log0.txt").read_text() == "new"
    new = seen.folder / "new0.pt"
    # The weights would take 256 MiB.
    assert sum(each.stat().st_size for each in (new, *seen.folder.glob("sharded/*"))) < 2**20
    with pytest.raises(Exception, match="saved_at_fidelity_timing"):
        torch.load(new)
    with pytest.raises(RuntimeError, match="has no weights"):
        torch.load(new, weights_only=False)


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=pytest.mark.soak), {"as_gpu": True}], ids=["cpu", "gpu"]
)
def test_calls_bytes_and_times_are_those_of_full(options):
    full, timing = (
        fabriclab.run(
            "upn512",
            script=SCRIPTS / "alike.py",
            ranks=2,
            compute_rate="10TFLOPS",
            fidelity=fidelity,
            **options,
        )
        for fidelity in ("full", "timing")
    )
    assert len(full.steps_us) == 10
    assert timing.steps_us == full.steps_us
    assert timing.jobs[0].collectives == full.jobs[0].collectives
    assert timing.counters == full.counters
    # CRCs go into the digest, so the payloads did differ.
    assert timing.digest != full.digest


def assert_like_llm(step, sizes):
    assert step.bytes == llama_step.closed_form(sizes)
    assert step.step_us == pytest.approx(step.llm.step_us, rel=llama_step.TOLERANCE)
    own_rate = re.search(r"([\d,]+) tokens/s", step.printed)[1]
    rate = step.llm.tokens_per_s * step.llm.step_us / step.step_us
    assert int(own_rate.replace(",", "")) == pytest.approx(rate, rel=0.01)


def test_two_layers_of_the_8b_model_step_as_the_llm_workload_does():
    sizes = llama_step.LLAMA3_8B | {"layers": 2, "vocab": 8192}
    assert_like_llm(llama_step.measure(ranks=2, **sizes), sizes)


@pytest.mark.soak
@pytest.mark.timeout(2 * llama_step.MOST_SECONDS)
def test_the_whole_8b_model_steps_as_the_llm_workload_does():
    # Meta's own count.
    assert llama_step.parameters(**llama_step.LLAMA3_8B) == 8_030_261_248
    step = llama_step.measure()
    assert_like_llm(step, llama_step.LLAMA3_8B)
    assert step.memory <= llama_step.MOST_BYTES
    # Wall time would depend on what else the machine runs.
    assert step.cpu_s <= llama_step.MOST_SECONDS


@pytest.mark.soak
@pytest.mark.parametrize("flags", [[], ["--as-gpu"]], ids=["cpu", "gpu"])
def test_the_usual_ways_to_write_a_model_take_the_time_of_their_flops(flags, tmp_path):
    words = "torchrun dgx-h100 --nproc-per-node=2 --fidelity=timing --set=transport.burst=auto"
    script = SCRIPTS / "llama_variants.py"
    done = cli(*words.split(), "--compute-rate=1TFLOPS", *flags, script, llama_step.EXAMPLE, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    tokens, hidden, ffn = 8192, 1024, 2048
    # The forward pass of two layers, in seconds.
    products = 2 * 2 * tokens * hidden * (2.5 * hidden + 3 * ffn) / 1e12
    scores = 2 * 4 * tokens**2 * hidden / 1e12
    last_products = 2 * 2 * tokens * hidden * ffn / 1e12
    plain = 3 * products + 3.5 * scores
    expected = dict.fromkeys(["direct", "meta", "compiled", "ddp"], plain)
    # PyTorch stops recomputing a layer once it has all that the backward pass needs.
    expected["recomputed"] = plain + products + scores - last_products
    assert json.loads((tmp_path / "seconds.json").read_text()) == pytest.approx(expected, rel=0.002)


@pytest.mark.soak
def test_a_model_too_large_for_full_is_told_the_flags(tmp_path):
    script = write(
        tmp_path,
        "large.py",
        """
        import sys, torch
        torch.nn.Linear(1024, 1024)
        print("the small one is built", file=sys.stderr)
        torch.nn.Linear(2**20, 2**20, device="meta")
        """,
    )
    before, after = cli("torchrun", "upn512", "--nproc-per-node=1", script).stderr.split("is built")
    assert "warning" not in before
    assert "add --fidelity timing --set transport.burst=auto" in after


@pytest.mark.soak
def test_a_drill_restarts_a_script_from_a_blank_checkpoint(tmp_path):
    drill = write(
        tmp_path,
        "restart.yaml",
        f"""
        topology: upn512
        fidelity: timing
        spares: 1
        ranks: 2
        job:
          script: {ROOT / "examples/transformer.py"}
          args: [--steps, 5, --checkpoint, "{{checkpoints}}/state.pt"]
          max_restarts: 1
        faults: [{{kill: xpu1, step: 3}}]
        expect: {{ok: true}}
        """,
    )
    done = cli("drill", drill)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.soak
def test_a_run_with_a_fault_is_kept_and_replayed_at_its_fidelity(tmp_path):
    words = "torchrun upn512 --nproc-per-node=2 --fidelity=timing --fault=flap=nic1-sw0,at=20us,duration=50us"
    first = cli(*words.split(), "--json", "--out=run", SCRIPTS / "alike.py", cwd=tmp_path)
    again = cli("replay", "run", "--json", cwd=tmp_path)
    assert (first.returncode, again.returncode) == (0, 0), first.stderr + again.stderr
    kept, replayed = json.loads(first.stdout), json.loads(again.stdout)
    assert kept["counters"]["retransmitted"] > 0
    assert (replayed["fidelity"], replayed["digest"]) == ("timing", kept["digest"])


@pytest.mark.soak
def test_a_run_repeats_in_any_placement_and_suggests_bursts(tmp_path):
    script = write(
        tmp_path,
        "large.py",
        """
        import torch
        torch.distributed.init_process_group()
        torch.distributed.all_reduce(torch.empty(2**22))
        """,
    )
    words = "torchrun", "upn512", "--nproc-per-node=2", "--fidelity=timing", "--json"
    runs = [cli(*words, f"--workers={workers}", script) for workers in (0, 2)]
    assert len({json.loads(done.stdout)["digest"] for done in runs}) == 1
    assert "--set transport.burst=auto" in runs[0].stderr
    assert "frame by frame" not in cli(*words, "--set=transport.burst=auto", script).stderr
