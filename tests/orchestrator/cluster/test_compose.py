"""What `fabriclab compose` writes. test_docker.py runs it."""

import pytest
from ruamel.yaml import YAML

from tests.support import ROOT, cli, write


def services(folder):
    every = YAML(typ="safe", pure=True).load(folder / "compose.yaml")["services"]
    return {name: each for name, each in every.items() if "profiles" not in each}


def test_the_shipped_project_is_the_commands_output(tmp_path):
    assert cli("compose", "upn512", "--out", tmp_path).returncode == 0
    for name in ("compose.yaml", "topology.yaml", "monitoring/alerts.yml"):
        assert (tmp_path / name).read_text() == (ROOT / "docker" / name).read_text()


def test_each_device_has_a_service_and_none_has_more_than_it_needs():
    shipped = services(ROOT / "docker")
    assert set(shipped) == {
        "orchestrator",
        "sw0",
        *(f"{kind}{n}" for kind in ("xpu", "nic") for n in range(8)),
    }
    assert [port for each in shipped.values() for port in each.get("ports", ())] == ["127.0.0.1::7400"]
    assert all(each["healthcheck"] and each["cap_drop"] == ["ALL"] for each in shipped.values())
    assert {
        volume for name, each in shipped.items() if name != "orchestrator" for volume in each["volumes"]
    } == {"worker-key:/run/fabriclab:ro"}


def test_two_networks_have_a_service_for_each_nic_and_only_one_health_check(tmp_path):
    assert cli("compose", "dgx-h100", "--out", tmp_path).returncode == 0
    written = services(tmp_path)
    assert {f"{kind}{n}" for kind in ("xpu", "nic", "upnic") for n in range(16)} | {"upsw7"} <= set(written)
    assert [name for name, each in written.items() if "healthcheck" in each] == ["orchestrator"]


def test_devices_can_be_grouped_and_names_stay_text(tmp_path):
    text = "shape: {kind: custom, xpus: 1, switches: [Orchestrator, _a, 'no'], cables: []}"
    topology = write(tmp_path, "a: $HOME #.yaml", text)
    assert cli("compose", topology, "--workers=4", "--out", tmp_path / "p").returncode == 0
    written = services(tmp_path / "p")
    assert list(written) == ["orchestrator", "xpu0-nic0", "switch.orchestrator", "switch._a", "no"]
    assert "--name=xpu0+nic0" in written["xpu0-nic0"]["command"] and "$" not in str(
        written["orchestrator"]["volumes"]
    )


@pytest.mark.parametrize("flags", [["--workers=0"], ["--set=shape.xpus=600"], ["--out=."]])
def test_bad_flags_write_nothing(tmp_path, flags):
    write(tmp_path, "mine", "")
    done = cli("compose", "upn512", "--out=new", *flags, cwd=tmp_path)
    assert done.returncode == 2 and [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_large_project_has_longer_to_come_up(tmp_path):
    assert cli("compose", "dgx-h100", "--workers=40", "--out", tmp_path).returncode == 0
    written = services(tmp_path)
    assert all("--join-timeout=600s" in each["command"] for each in written.values())
    assert written["orchestrator"]["healthcheck"]["start_period"] == "10m"
