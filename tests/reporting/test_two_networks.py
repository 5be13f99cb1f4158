import json
import re
from collections import Counter

import pytest

import fabriclab
from fabriclab.orchestrator.run.observe import plan_of
from fabriclab.orchestrator.topology.loading.load import load_topology
from fabriclab.orchestrator.topology.planning.plan import Blueprint
from fabriclab.reporting.map_layout import Layout
from tests.support import cli, cli_json, servers, write


def summary_of(folder, *flags):
    topology = write(folder, "servers.yaml", json.dumps(servers()))
    done = cli("run", topology, "--size=32KiB", "--algo=ring", "--workers=0", *flags)
    assert done.returncode == 0, done.stderr
    return {line[:11].strip(): line[11:] for line in done.stdout.splitlines()}


def test_the_summary_names_detours_only_if_there_were_any(tmp_path):
    assert "detours" not in summary_of(tmp_path)
    assert summary_of(tmp_path, "--ranks=3")["networks"].endswith(" and 0 B on scale-out")
    assert re.match(r"(xpu\d|\d xPUs) relayed", summary_of(tmp_path, "--fault=kill=nic2,at=2us")["detours"])
    # The path is broken from the start, so nothing is under way when the way changes.
    fallback = summary_of(tmp_path, "--ranks=3", "--fault=down=upnic1-*,standing=true")["detours"]
    assert fallback.endswith("fell back on scale-out")


def test_bursts_on_either_network_are_noted(tmp_path):
    inner = "--set=scale_up.transport.burst=4"
    assert summary_of(tmp_path, inner)["bursts"].startswith("scale_up.transport.burst is 4:")
    both = summary_of(tmp_path, inner, "--set=transport.burst=2")["bursts"]
    assert both.startswith("transport.burst is 2 and scale_up.transport.burst is 4:")
    assert cli_json("bench", "allreduce", tmp_path / "servers.yaml", "-e8", "-n1", inner)["burst"] == 4


def test_a_folder_replays_and_its_page_and_trace_have_each_network(tmp_path):
    result = fabriclab.run(servers(), size="64KiB", algo="ring", faults=["kill=nic2,at=3us"], out=tmp_path)
    assert cli_json("replay", tmp_path, "--workers=0")["digest"] == result.digest
    assert cli("report", tmp_path).returncode == 0
    page = (tmp_path / "report.html").read_text()
    assert page.count('class="server"') == 2 and page.count('class="struck"') == 1
    for text in ("dead-device at nic2", "relayed", "Throughput, scale-up", "Throughput, scale-out"):
        assert text in page
    events = json.loads((tmp_path / "report.trace.json").read_text())["traceEvents"]
    groups = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    tracks = {(groups[each["pid"]], each["name"]) for each in events if each["ph"] == "C"}
    # Six NICs are cabled to two planes each. Outside, they have a cable each, and so have the three rails.
    assert Counter(group for group, _ in tracks) == {"scale-up links": 2 * 12, "scale-out links": 2 * 9}


@pytest.mark.parametrize("inside", [{"planes": 2}, {"shape": {"kind": "mesh", "dimensions": 1}}])
def test_the_map_has_each_domain_under_its_own_xpus_though_servers_are_uneven(inside):
    topology = load_topology(servers(6, 4) | {"scale_up": inside})
    plan = plan_of(topology, Blueprint(topology, 0).fabric)
    layout = Layout(plan)
    assert len(set(layout.at.values())) == topology.wiring.devices
    _, xpus_y = layout.at["xpu0"]
    for name in [*plan.switches, *plan.xpu_of]:
        _, y = layout.at[name]
        assert (y > xpus_y) == name.startswith("up") and 0 < y < layout.height
    for devices in plan.servers.values():
        left, right = layout.span_of([name for name in devices if name in plan.xpu_of])
        assert all(left < layout.at[name][0] < right for name in devices)
