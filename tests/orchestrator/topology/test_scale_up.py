"""The section `scale_up` adds a second network."""

import pytest

import fabriclab
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.keys.patterns import match_devices
from fabriclab.orchestrator.topology.loading.load import changed_topology, load_topology
from tests.support import servers, write


def load(source, **changes):
    return load_topology(source, [(key, Document.of(value, "--set")) for key, value in changes.items()])


def named(topology, pattern):
    return [topology.wiring.device_name(device) for device in match_devices(topology.wiring, [pattern])]


def rates(topology, cable_name):
    cable = [topology.wiring.cable_name(each) for each in range(topology.wiring.cables)].index(cable_name)
    return {link.rate // 10**9 for link in topology.links_of(cable)}


def test_each_network_has_the_figures_of_its_own_profile_and_changes():
    topology = load(servers(outer="infiniband", inner="nvlink"), **{"scale_up.switch.latency": "1ns"})
    assert rates(topology, "nic0-tor0") == {400}
    assert rates(topology, "upnic0-upsw0") == {900}
    latencies = {topology.wiring.names[address]: each.latency for address, each in topology.switches.items()}
    assert (latencies["upsw3"], latencies["tor0"]) == (1000, 130_000)


def test_a_server_has_its_xpus_their_nics_and_its_own_switches():
    assert named(load(servers(4, 2)), "host1") == [
        *("xpu2", "xpu3", "nic2", "nic3", "upnic2", "upnic3", "upsw2", "upsw3")
    ]
    # A domain of two servers has switches that belong to neither.
    assert named(load(servers(4, 2), **{"scale_up.xpus": 4}), "host0")[-1] == "upnic1"
    assert named(load("hpn"), "host3")[-1] == "sw3"


def test_a_profile_that_has_host_switches_loses_them_beside_scale_up():
    topology = load("hpn", **{"scale_up.profile": "nvlink"})
    assert "sw0" not in topology.wiring.names
    assert len(named(topology, "upsw*")) == 4 * 4


@pytest.mark.parametrize(("given", "domains"), [(4, [0, 0, 0, 0, 1, 1]), ([1, 3, 2], [0, 1, 1, 1, 2, 2])])
def test_domains_may_be_uneven(given, domains):
    assert load(servers(), **{"scale_up.xpus": given}).wiring.domain_of == domains


def test_a_domain_may_have_another_shape():
    topology = servers(8, 4) | {
        "scale_up": {"profile": "ub-mesh", "shape": {"kind": "mesh", "dimensions": 1}}
    }
    assert rates(load(topology), "upsw4-upsw7")
    assert fabriclab.run(topology, size="16KiB", collective="alltoall").ok


def test_its_record_loads_as_the_same_fabric():
    topology = load(servers(outer="hpn", inner="ualink", spines=2), **{"scale_up.links.length": "1m"})
    again = changed_topology(topology)
    assert (again.written, again.links, again.switches) == (
        topology.written,
        topology.links,
        topology.switches,
    )


@pytest.mark.parametrize(
    ("section", "line", "problem"),
    [
        ("  profile: nvlnik", 3, "scale_up.profile: 'nvlnik' is not a profile or a file; did you mean"),
        ("  links: {rat: 1Gbps}", 3, "scale_up.links.rat: unknown key"),
        ("  xpus: [4, 5]", 3, "scale_up.xpus: add up to 9 xPUs, and the fabric has 8"),
        ("  switch: {buffer: 64}", 3, "scale_up.switch.buffer: 64 bytes cannot hold one frame"),
        ("  transport: {congestion: mine.py}", 3, "runs on the scale-out network only"),
        ("  planes: 2\n  shape: {kind: mesh}", 3, "scale_up.planes: is for a domain with no shape"),
        ("  xpus: 7\n  shape: {kind: torus}", 3, "a torus in 2 dimensions cannot have 7 xPUs"),
    ],
)
def test_a_mistake_is_named_at_its_line(tmp_path, section, line, problem):
    path = write(tmp_path, "mine.yaml", f"shape: {{kind: rail, xpus: 8}}\nscale_up:\n{section}\n")
    with pytest.raises(fabriclab.ConfigError) as caught:
        load(path)
    assert f"mine.yaml:{line}: " in str(caught.value)
    assert problem in str(caught.value)


def test_a_change_does_not_add_a_network_by_accident():
    with pytest.raises(fabriclab.ConfigError, match="has no such network"):
        load("rocev2", **{"scale_up.links.loss": "1%"})
