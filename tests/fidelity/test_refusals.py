"""What a fidelity cannot model, or cannot hold, is refused before anything runs, with the one that can."""

import pytest

import fabriclab
from fabriclab import ConfigError
from fabriclab.orchestrator.topology.faults.entries import FAULT_KINDS
from tests.support import cli, write

SMALL = {"size": "4KiB", "workers": 0}


async def main(xpu):
    return xpu.rank


@pytest.mark.parametrize(
    ("fidelity", "options", "named", "least"),
    [
        ("timing", {"program": main, "size": None}, "program: code of your own", "full"),
        ("flow", {"script": "train.py", "size": None}, "script: a PyTorch script", "timing"),
        ("flow", {"algo": "mine.py"}, "algo: code of your own", "full"),
        ("timing", {"set": {"links.corrupt": 0.1}}, "links.corrupt", "full"),
        ("timing", {"faults": "degrade=nic0-sw0,corrupt=1%"}, "'corrupt' in the fault", "full"),
        ("timing", {"faults": "miscompute=sw0"}, "the fault 'miscompute sw0'", "full"),
        ("timing", {"capture": "nic0-sw0"}, "capture: a capture", "full"),
        ("flow", {"faults": "drop=nic0->sw0"}, "the fault 'drop nic0->sw0'", "timing"),
        ("flow", {"faults": ["drop=nic0->sw0", "miscompute=sw0"]}, r"faults\[1\]", "full"),
        ("flow", {"set": {"links.flow_control": "pfc", "links.storm": True}}, "links.storm", "timing"),
    ],
)
def test_what_it_cannot_model(fidelity, options, named, least):
    with pytest.raises(ConfigError, match=f'{named}.* fidelity {fidelity} .*use fidelity="{least}"$'):
        fabriclab.run("plain", fidelity=fidelity, **SMALL | options)


def test_every_kind_of_fault_says_what_it_needs():
    assert [key for key, kind in FAULT_KINDS.items() if "least_fidelity" not in vars(kind)] == []


def test_a_key_of_a_topology_is_named_by_its_line(tmp_path):
    text = """
        profile: plain
        overrides:
          - {match: nic0-sw0, set: {rate: 100Gbps}}
          - {match: nic1-sw0, set: {corrupt: 1%}}
    """
    done = cli("run", write(tmp_path, "mine.yaml", text), "--fidelity", "flow")
    assert done.returncode == 2
    assert "mine.yaml:4: links.corrupt" in done.stderr and done.stderr.endswith("use --fidelity full\n")


def test_a_job_of_a_job_file_is_named_by_its_line(tmp_path):
    write(tmp_path, "mine.py", "async def main(xpu): ...")
    text = """
        fidelity: timing
        jobs:
          - {name: a, ranks: 2}
          - {name: b, ranks: 2, program: mine.py}
    """
    with pytest.raises(ConfigError, match=r"jobs.yaml:4: jobs\[1\].program: .*use 'fidelity: full'"):
        fabriclab.run("plain", job=write(tmp_path, "jobs.yaml", text))


def test_the_jobs_of_a_file_cannot_differ():
    jobs = [{"name": "a", "fidelity": "flow"}, {"name": "b", "fidelity": "timing"}]
    with pytest.raises(ConfigError, match=r"jobs\[1\].fidelity: the file also asks for flow"):
        fabriclab.run("plain", job={"jobs": jobs})


@pytest.mark.parametrize(
    ("fidelity", "expect", "least"),
    [
        ("timing", "same_results: true", "full"),
        ("timing", "error: WrongResult", "full"),
        ("flow", "counters: {retransmitted: {max: 0}}", "timing"),
        ("flow", "diagnosis: incast", "timing"),
        ("flow", "diagnosis: none", "timing"),
    ],
)
def test_an_expectation_that_would_check_nothing(tmp_path, fidelity, expect, least):
    text = f"topology: plain\nfidelity: {fidelity}\nfaults: [down=nic0-sw0]\nexpect: {{{expect}}}"
    with pytest.raises(ConfigError, match=f"drill.yaml:4: expect.*use 'fidelity: {least}', or leave it out"):
        fabriclab.drill(write(tmp_path, "drill.yaml", text))


def test_a_word_that_is_no_fidelity():
    with pytest.raises(ConfigError, match="fidelity: 'flows' is not a fidelity; did you mean 'flow'"):
        fabriclab.run("plain", fidelity="flows")


def test_a_campaign_has_none():
    with pytest.raises(ConfigError, match="fidelity: unknown option"):
        fabriclab.chaos("plain", fidelity="flow")


def test_tensors_that_do_not_fit_suggest_timing_with_bursts():
    done = cli("run", "dgx-h100", "--size", "64GiB")
    assert done.returncode == 2
    assert done.stderr.endswith("try --fidelity timing --set transport.burst=auto\n")


def test_no_fidelity_is_suggested_that_would_refuse_the_job():
    with pytest.raises(ConfigError, match=r"smaller size or fewer ranks$"):
        fabriclab.run("plain", size="512GiB", faults="miscompute=sw0")


def test_too_many_routes_suggest_flow(monkeypatch):
    monkeypatch.setattr("fabriclab.model.routes._MAX_ROUTES", 10)
    with pytest.raises(ConfigError, match=r'routes.*try fidelity="flow"'):
        fabriclab.run("plain", fidelity="timing")
    assert fabriclab.run("plain", fidelity="flow").ok


def test_too_many_flows(monkeypatch):
    monkeypatch.setattr("fabriclab.orchestrator.workers.limits._BYTES_PER_FLOW", 2**40)
    with pytest.raises(ConfigError, match="about 56 flows, so use fewer ranks"):
        fabriclab.run("plain", collective="alltoall", algo="direct", fidelity="flow")


def test_too_many_frames_suggest_bursts_and_flow():
    with pytest.raises(ConfigError, match=r'would take hours.*transport.burst.*fidelity="flow"'):
        fabriclab.run("plain", size="512GiB", fidelity="timing")
