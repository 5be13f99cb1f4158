import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.nodes.collectives.test_allreduce import check_random_job, jobs
from tests.support import EVERY_DEVICE, HOSTILE, ROOT, cli_json, fingerprint, returned, run, write

IMPAIRED = [part for key, value in HOSTILE.items() for part in ("--set", f"{key}={value}")]
FAULTS = ["--fault=flap=nic3-sw0,at=2us,duration=3us", "--fault=degrade=nic1-*,at=1us,delay=1ns,rate=2Tbps"]


@pytest.fixture
def busy_cores():
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    yield
    for spinner in spinners:
        spinner.kill()
        spinner.wait()


@pytest.mark.parametrize(
    "job",
    [
        ["--size", "128KiB", "--iters", "2"],
        pytest.param(
            ["--program", ROOT / "examples/counter.py", "--param", "draws=4"], marks=pytest.mark.soak
        ),
    ],
    ids=["allreduce", "program"],
)
@pytest.mark.slow
def test_placement_hash_seed_and_load_change_nothing(job, busy_cores):
    # Past the entry point, which would fix the hash seed: our own code must not depend on it.
    command = [sys.executable, "-c", "from fabriclab.cli.main import main; main()", "run", "plain", "--json"]
    results = [
        json.loads(
            subprocess.check_output(
                [*command, *job, *IMPAIRED, *FAULTS, *placement], env=os.environ | {"PYTHONHASHSEED": hashing}
            )
        )
        for placement, hashing in (([], "1"), (["--workers", "0"], "2"), (["--workers", "3"], "random"))
    ]
    assert [(result["ok"], result["processes"]) for result in results] == [(True, 17), (True, 0), (True, 3)]
    assert fingerprint(results[0]) == fingerprint(results[1]) == fingerprint(results[2])


@pytest.mark.slow
def test_a_set_of_strings_has_one_order_wherever_we_start_python(tmp_path, monkeypatch):
    letters = "list(set('abcdefghijklmnop'))"
    program = write(tmp_path, "p.py", f"async def main(xpu):\n    return {letters}")
    printed = subprocess.check_output(
        [sys.executable, "-c", f"import json; print(json.dumps({letters}))"],
        env=os.environ | {"PYTHONHASHSEED": "0"},
    )
    words = "run", "plain", "--ranks=1", "--workers=0", "--program", program
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    assert cli_json(*words, env=os.environ)["ranks"][0]["result"] == json.loads(printed)
    # pipx starts a command with -E, under which Python would ignore the seed.
    as_pipx = subprocess.check_output([sys.executable, "-E", "-m", "fabriclab", *words, "--json"])
    assert json.loads(as_pipx)["ranks"][0]["result"] == json.loads(printed)
    assert returned(run(program, ranks=1, workers=1)) == [json.loads(printed)]


def test_another_seed_loses_other_frames():
    results = [run(size="128KiB", set=HOSTILE, seed=seed) for seed in range(4)]
    assert len({result.digest for result in results}) == len({result.time_us for result in results}) == 4


def test_a_fault_on_one_link_leaves_the_draws_of_others_alone(tmp_path):
    flows = tmp_path / "flows.csv"
    flows.write_text("src,dst,size\n0,1,256KiB\n2,3,256KiB\n")
    plain, faulted = (
        run(flows=flows, set=HOSTILE, faults=faults).flows for faults in ([], ["degrade=nic2-sw0,loss=0.3"])
    )
    assert plain[0] == faulted[0]
    assert plain[1] != faulted[1]


def test_the_digest_covers_what_ranks_return():
    async def main(xpu):
        return xpu.params["x"]

    assert run(main, params={"x": 1}).digest != run(main, params={"x": 2}).digest


@pytest.mark.slow
def test_failures_repeat_in_any_placement():
    job = {"xpus": 3, "algo": "ring", "faults": ["down=nic1-sw0,at=3us"], "check": False}
    packed, apart = (run(**job, set={"transport.give_up": "100us"}, workers=n) for n in (0, EVERY_DEVICE))
    assert not packed.ok
    assert (packed.ranks, fingerprint(packed)) == (apart.ranks, fingerprint(apart))


def check_placements_agree(job, workers):
    assert fingerprint(check_random_job(job, workers)) == fingerprint(check_random_job(job))


@pytest.mark.slow
@settings(max_examples=4)
@given(jobs, st.sampled_from([2, 5, EVERY_DEVICE]))
def test_random_jobs_agree_across_placements(job, workers):
    check_placements_agree(job, workers)


@pytest.mark.soak
@pytest.mark.timeout(1800)
@settings(max_examples=100)
@given(jobs, st.sampled_from([2, 5, EVERY_DEVICE]))
def test_many_random_jobs_agree_across_placements(job, workers):
    check_placements_agree(job, workers)
