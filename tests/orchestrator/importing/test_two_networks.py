"""NVSwitches and inner dimensions become the scale-up network."""

import pytest

import fabriclab
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.orchestrator.importing.test_import import cables_of, imported


def simai(servers, has_tor=True, more=()):
    """`servers` has the GPUs of each NVSwitch."""
    gpus = max(map(max, servers)) + 1
    tor = gpus + len(servers)
    links = [f"{gpu} {gpus + number} 2400Gbps 25ns 0" for number, each in enumerate(servers) for gpu in each]
    links += [f"{gpu} {tor} 100Gbps 500ns 0" for gpu in range(gpus) if has_tor] + list(more)
    nodes = tor + 1 if has_tor else tor
    header = f"{nodes} 4 {len(servers)} {nodes - tor} {len(links)} H100"
    return "\n".join([header, " ".join(map(str, range(gpus, nodes))), *links, ""])


def test_cabling_a_servers_nics_to_a_tor_does_not_slow_its_ring(tmp_path):
    times = []
    for has_tor in (False, True):
        _, path = imported(tmp_path, simai([range(4)], has_tor))
        times.append(fabriclab.run(path, size="2MiB", algo="ring", set={"profile": "rocev2"}).time_us)
    on_the_wire_us = 3 * 2**20 * 8 / 2400e3
    assert times[0] == times[1] and on_the_wire_us < times[0] < 1.4 * on_the_wire_us


@pytest.mark.parametrize(
    ("servers", "more", "domains"),
    [
        ([[0, 1, 2], [3, 4]], [], [0, 0, 0, 1, 1]),
        ([[0, 1], [3, 4]], [], [0, 0, 1, 2, 2]),
        ([[0, 1], [0, 1], [2, 3], [2, 3]], [], [0, 0, 1, 1]),
        ([[0, 1], [2, 3], [4, 5], [6, 7]], ["8 9 1Tbps 1ns 0", "10 11 1Tbps 1ns 0"], [0] * 4 + [1] * 4),
        ([[0, 1], [2, 3]], ["0 1 1Tbps 1ns 0", "2 3 1Tbps 1ns 0", "1 2 1Tbps 1ns 0"], [0, 0, 1, 1]),
    ],
)
def test_servers_of_any_size_and_cabling_run(tmp_path, servers, more, domains):
    _, path = imported(tmp_path, simai(servers, more=more))
    assert load_topology(path).wiring.domain_of == domains
    assert fabriclab.run(path, size="4KiB").ok


def test_interleaved_servers_are_renumbered_and_keep_their_links(tmp_path):
    text = simai([[0, 2], [1, 3]]).replace("2 4 2400", "2 4 1200").replace("1 6 100", "1 6 50")
    done, path = imported(tmp_path, text)
    rates = {name: link[0] / 1e9 for name, link in cables_of(path).items()}
    assert (rates["upnic0-upsw0"], rates["upnic1-upsw0"], rates["nic2-sw6"]) == (2400, 1200, 50)
    assert "ranks count server by server" in done.warnings[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (simai([[0, 1], [0, 1], [2, 3]]), "the servers of GPU 0 and GPU 2 differ"),
        (simai([[0, 1]], more=["2 3 1Gbps 1us 0"]), "nvswitch2 is cabled to sw3"),
        (simai([[0, 1], [2, 3]], has_tor=False), "has no path to"),
    ],
)
def test_what_two_networks_cannot_hold_is_refused(tmp_path, text, words):
    with pytest.raises(fabriclab.ConfigError, match=words):
        imported(tmp_path, text)


@pytest.mark.parametrize("blocks", ["Switch, Switch", "FullyConnected, Ring", "Ring, FullyConnected"])
def test_astras_last_dimension_joins_the_domains(tmp_path, blocks):
    text = f"topology: [{blocks}]\nnpus_count: [2, 4]\nbandwidth: [100, 10]\nlatency: [50, 500]\n"
    _, path = imported(tmp_path, text)
    assert load_topology(path).wiring.domain_of == [0, 0, 1, 1, 2, 2, 3, 3]
    assert fabriclab.run(path, collective="alltoall", size="4KiB").ok
    assert fabriclab.check(path).relayed_pair == (0, 3)
