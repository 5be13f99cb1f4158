import json
import re
import shlex

import pytest

import fabriclab
from tests.support import ROOT, cli, cli_json, write

RUNBOOKS = [
    "slow-host-link",
    "training-failure",
    "flapping-optic",
    "incast",
    "firmware-mismatch",
    "wrong-class",
    "swapped-cables",
    "lossy-spine",
    "hung-nic",
    "throttled-xpu",
    "starved-class",
    "small-window",
    "short-headroom",
    "rank-order",
]


def findings_of(folder):
    return [(each["cause"], each["where"]) for each in cli_json("diagnose", folder)["findings"]]


def recorded(folder, topology="plain", **options):
    fabriclab.run(topology, **{"size": "128KiB", "iters": 3, "check": False} | options, out=folder / "run")
    return folder / "run"


def test_the_findings_need_neither_the_fault_log_nor_the_impairments(tmp_path):
    overrides = [{"match": "nic2-sw0", "set": {"loss": 0.07}}]
    faults = ["flap=nic5-sw0,at=3us,duration=2us", "pause=xpu1,at=1us,duration=20us"]
    folder = recorded(tmp_path, set={"overrides": overrides}, faults=faults)
    whole = cli_json("diagnose", folder)
    for path in folder.iterdir():
        if path.name != "observed.json":
            path.unlink()
    assert not re.search(r'0\.07|"fault"|flap|pause xpu', (folder / "observed.json").read_text())
    assert cli_json("diagnose", folder) == whole and whole["version"] == 1
    assert findings_of(folder) == [
        ("flapping-link", "nic5-sw0"),
        ("straggler", "xpu1"),
        ("lossy-link", "nic2-sw0"),
    ]
    assert all(each["evidence"] and each["advice"] for each in whole["findings"])


def test_a_healthy_run_has_no_finding(tmp_path):
    assert "no finding" in cli("diagnose", recorded(tmp_path)).stdout


@pytest.mark.parametrize(("planes", "cause"), [(1, "degraded-switch"), (2, "lossy-link")])
def test_loss_everywhere_is_one_finding(tmp_path, planes, cause):
    folder = recorded(tmp_path, set={"links.loss": 0.05, "shape.planes": planes}, iters=1)
    assert [found for found, _ in findings_of(folder)] == [cause]


def test_an_outage_of_an_idle_cable_comes_after_what_hurt(tmp_path):
    faults = ["flap=nic7-sw0,duration=1us", "degrade=nic1-sw0,rate=10Gbps"]
    found = findings_of(recorded(tmp_path, ranks=4, algo="ring", faults=faults))
    assert found == [("slow-link", "nic1-sw0"), ("flapping-link", "nic7-sw0")]


@pytest.mark.parametrize(
    ("topology", "options", "first"),
    [
        ("upn512", {"faults": ["pause=xpu3,duration=50us"]}, ("straggler", "xpu3")),
        ("upn512", {"ranks": 4, "faults": ["kill=xpu7", "down=nic1-sw0"]}, ("link-down", "nic1-sw0")),
        (
            "upn512",
            {"set": {"overrides": [{"match": "nic5-sw0", "set": {"delay": "5us"}}]}},
            ("slow-link", "nic5-sw0"),
        ),
        (
            "upn512",
            {"set": {"shape.xpus": 3, "overrides": [{"match": "nic1-*", "set": {"rate": "25Gbps"}}]}},
            ("slow-link", "nic1-sw0"),
        ),
        ("torus", {"workload": "incast", "size": "1MiB", "iters": 1}, ("incast", "nic0")),
        ("upn512", {"collective": "gather", "size": "512KiB"}, None),
    ],
)
def test_the_first_finding_of_everyday_cases(tmp_path, topology, options, first):
    assert next(iter(findings_of(recorded(tmp_path, topology, **options))), None) == first


def test_an_incast_is_found_though_its_target_sends_too(tmp_path):
    flows = write(
        tmp_path, "f.csv", "src,dst,size\n0,7,1MiB\n" + "".join(f"{n},0,256KiB\n" for n in range(1, 7))
    )
    assert findings_of(recorded(tmp_path, "uec", flows=flows, size=None, iters=None))[0] == ("incast", "nic0")


@pytest.mark.slow
def test_requests_below_the_bulk_class_are_misclassified(tmp_path):
    inverted = "--set=qos.classes.1.match=[nic0..2,nic4..6]"
    cli("drill", "wrong-class", "--workers=0", inverted, "--out", tmp_path / "run")
    assert findings_of(tmp_path / "run")[0] in [("qos-misclassified", each) for each in ("nic3", "nic7")]


def test_a_failed_run_prints_its_first_finding():
    done = cli("run", "plain", "--size=64KiB", "--workers=0", "--fault=kill=xpu3,at=1us")
    assert done.returncode == 1 and "finding    dead-device at xpu3" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNBOOKS)
def test_a_runbooks_cure_ends_its_symptom(name):
    cure = re.search(r"# The cure: (.*)", (ROOT / f"drills/{name}.yaml").read_text())[1]
    assert f"`{cure}`" in (ROOT / "docs/runbooks.md").read_text()
    (cured,) = cli_json("drill", name, "--workers=0", *shlex.split(cure))["drills"]
    symptoms = [check for check in cured["checks"] if check["name"] not in ("ok", "diagnosis")]
    assert cured["result"]["ok"] and symptoms and not any(check["ok"] for check in symptoms)


@pytest.mark.slow
def test_the_run_without_faults_has_swapped_cables_back_in_place():
    assert cli_json("drill", "swapped-cables", "--workers=0")["drills"][0]["slowdown"] > 2


@pytest.mark.parametrize(
    ("expected", "status"),
    [
        ("{cause: Lossy Link, where: sw0-nic1}", 0),
        ("{where: nic*-sw0}", 0),
        ("lossy-link", 0),
        ("{cause: lossy-link, where: nic0-sw0}", 1),
        ("{cause: slow-link, where: nic1-sw0}", 1),
        ("none", 1),
        ("{cause: lossy}", 2),
        ("{where: nic9-sw0}", 2),
        ("{cause: none, where: sw0}", 2),
        ("{}", 2),
    ],
)
def test_a_drill_holds_its_expectation_against_the_first_finding(tmp_path, expected, status):
    head = "topology: plain\njob: {size: 256KiB, ranks: 3}\nfaults: ['degrade=nic1-sw0,loss=10%']\n"
    done = cli("drill", write(tmp_path, "d.yaml", f"{head}expect:\n  diagnosis: {expected}"), "--workers=0")
    assert done.returncode == status and ("d.yaml:5: expect.diagnosis" in done.stderr) == (status == 2)


@pytest.mark.parametrize("command", ["diagnose", "report"])
def test_a_damaged_folder_is_refused(tmp_path, command):
    path = recorded(tmp_path, size="4KiB") / "observed.json"
    whole = json.loads(path.read_text())
    no_cables = whole | {"plan": whole["plan"] | {"cables": []}}
    for text in ("", path.read_text()[:500], "[]", json.dumps(whole | {"version": 2}), json.dumps(no_cables)):
        path.write_text(text)
        done = cli(command, path.parent)
        assert done.returncode == 2 and "observed.json" in done.stderr and done.stderr.count("\n") == 1
    assert cli(command, tmp_path / "nothing").returncode == 2
