"""In-band telemetry of watched flows, against closed forms."""

import json

import pytest

import fabriclab
from fabriclab import ConfigError
from tests.support import cli, cli_json, fingerprint, run, servers, write

# The plain profile's figures, in bytes and microseconds.
FRAME = 4096 + 64
BYTE = 8 / 400e3
CABLE = 0.1
PIPELINE = 0.25
LEAF_SPINE = {"kind": "leaf-spine", "xpus": 4, "xpus_per_leaf": 2, "spines": 2}


def watched(tmp_path, flows, rows, topology="plain", keys=(), **options):
    """Runs the puts in `rows`, and gives the result and the paths."""
    lines = ["src,dst,size", *(",".join(map(str, row)) for row in rows)]
    options = {"flows": write(tmp_path, "flows.csv", "\n".join(lines)), "workers": 0, **options}
    folder = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
    result = fabriclab.run(topology, set={"telemetry.flows": flows, **dict(keys)}, out=folder, **options)
    paths = fabriclab.paths(folder).paths
    for path in paths:
        assert sum(hop.delay_us for hop in path.hops) == pytest.approx(path.latency_us)
    return result, paths


def links(path):
    return [hop.link for hop in path.hops]


@pytest.mark.parametrize("record", [0, 8])
def test_a_lone_frame_takes_the_closed_form_and_grows_at_each_switch(tmp_path, record):
    keys = {"shape": LEAF_SPINE | {"spines": 1}, "telemetry.record_bytes": record}
    _, (path,) = watched(tmp_path, "xpu0->xpu3", [(0, 3, 4096), (1, 0, 4096)], keys=keys)
    assert links(path) == ["nic0->leaf0", "leaf0->spine0", "spine0->leaf1", "leaf1->nic3"]
    wires = [(FRAME + switches * record) * BYTE + CABLE for switches in range(4)]
    assert [hop.wire_us for hop in path.hops] == pytest.approx(wires)
    assert [hop.switch_us for hop in path.hops] == [0, PIPELINE, PIPELINE, PIPELINE]
    assert path.latency_us == pytest.approx(sum(wires) + 3 * PIPELINE)
    assert (path.frames, path.payload_bytes, path.share) == (1, 4096, 1)


@pytest.mark.parametrize("fidelity", ["full", "timing"])
def test_an_incasts_queue_and_wait_are_the_closed_form(tmp_path, fidelity):
    """In each frame's time, three frames come and one leaves.

    So in round r, from 0, the frame that comes in place p leaves after (3r + p) frames, and waits (2r + p).
    """
    rounds = 12
    keys = {"shape.xpus": 4, "telemetry.record_bytes": 0, "transport.burst": 1}
    rows = [(sender, 0, rounds * 4096) for sender in (1, 2, 3)]
    _, paths = watched(tmp_path, "*->xpu0", rows, keys=keys, fidelity=fidelity)
    assert [path.frames for path in paths] == [rounds] * 3
    for place, path in enumerate(reversed(paths)):
        first, last = path.hops
        waits = [2 * each + place for each in range(rounds)]
        assert first.delay_us == pytest.approx(FRAME * BYTE + CABLE) and not first.queue_bytes
        assert last.wait_us == pytest.approx(sum(waits) / rounds * FRAME * BYTE)
        assert last.max_wait_us == pytest.approx(max(waits) * FRAME * BYTE)
        # The frame that is on the wire, or is just about to be, may count as ahead or not.
        assert last.queue_bytes / FRAME == pytest.approx(sum(waits) / rounds - 0.5, abs=0.5)
        assert last.max_queue_bytes / FRAME == pytest.approx(max(waits) - 0.5, abs=0.5)
        assert path.max_latency_us == pytest.approx((max(waits) + 2) * FRAME * BYTE + 2 * CABLE + PIPELINE)


@pytest.mark.parametrize("controller", ["none", "dcqcn", "nscc", "rccc", "tcp", "hpcc"])
def test_the_records_cost_their_bytes_under_every_controller_or_else_change_nothing(tmp_path, controller):
    keys = {"shape.xpus": 3, "transport.congestion": controller}
    rows = [(1, 0, "16KiB"), (2, 0, "16KiB")]
    costly, (path,) = watched(tmp_path, "xpu1->xpu0", rows, keys=keys)
    free, _ = watched(tmp_path, "xpu1->xpu0", rows, keys=keys | {"telemetry.record_bytes": 0})
    unwatched = run(xpus=3, set=keys, flows=tmp_path / "flows.csv", workers=0)
    assert fingerprint(free) == fingerprint(unwatched)
    added = costly.counters.wire_bytes - unwatched.counters.wire_bytes
    assert added == (0 if controller == "hpcc" else 8 * path.frames) and path.frames == 4


def test_a_sprayed_flow_shows_each_path_with_the_share_that_the_ports_counted(tmp_path):
    keys = {"shape": LEAF_SPINE, "transport.paths": "spray"}
    _, paths = watched(tmp_path, "nic0->nic3", [(0, 3, "256KiB")], keys=keys)
    assert {links(path)[1] for path in paths} == {"leaf0->spine0", "leaf0->spine1"}
    assert sum(path.share for path in paths) == pytest.approx(1)
    observed = json.loads((tmp_path / "run1/observed.json").read_text())
    sent = {
        life["name"]: max(port["sent_bytes"] for port in life["reading"]["ports"])
        for life in observed["lives"]
        if life["name"].startswith("spine")
    }
    for path in paths:
        assert path.share == pytest.approx(sent[links(path)[1].split(">")[1]] / sum(sent.values()), abs=0.01)


def test_a_rerouted_flow_shows_the_old_path_and_then_the_new(tmp_path):
    keys = {"shape": LEAF_SPINE, "transport.paths": "ecmp"}
    _, (healthy,) = watched(tmp_path, "xpu0->xpu3", [(0, 3, "4KiB")], keys=keys)
    fault = f"down={links(healthy)[1].replace('>', '')},at=4us"
    _, paths = watched(tmp_path, "xpu0->xpu3", [(0, 3, "512KiB")], keys=keys, faults=[fault])
    old, new = sorted(paths, key=lambda path: path.first_us)
    assert links(old) == links(healthy) != links(new) and old.last_us < new.first_us


def test_a_relayed_flow_shows_its_legs_on_both_networks_and_not_the_relays_own_data(tmp_path):
    rows = [(0, 4, "64KiB"), (0, 1, "32KiB"), (1, 4, "32KiB")]
    _, paths = watched(tmp_path, "xpu0->xpu4", rows, servers(spines=0, planes=1))
    assert [(path.relays, path.leg, path.share, path.payload_bytes) for path in paths] == [
        (["xpu1"], leg, 1, 65536) for leg in (1, 2)
    ]
    assert links(paths[0]) == ["upnic0->upsw0", "upsw0->upnic1"]
    assert (links(paths[1])[0][:6], links(paths[1])[-1][-6:]) == ("nic1->", "->nic4")
    assert [path.hops[0].wire_us for path in paths] == pytest.approx([FRAME * BYTE + CABLE] * 2, rel=0.01)


def test_replays_on_a_link_count_as_its_wire_and_stamp_no_frame_twice(tmp_path):
    keys = {"shape.xpus": 2, "links.retry": True, "overrides": [{"match": "sw0->nic1", "set": {"loss": 0.2}}]}
    result, (path,) = watched(tmp_path, "xpu0->xpu1", [(0, 1, "128KiB")], keys=keys)
    assert result.counters.link_replays and path.frames == 32
    assert path.hops[1].wire_us > 1.5 * path.hops[0].wire_us


def test_bursts_count_as_their_frames_and_say_so(tmp_path):
    _, (path,) = watched(tmp_path, "xpu0->xpu1", [(0, 1, "1MiB")], keys={"transport.burst": 8})
    assert path.has_bursts and path.frames == 256


@pytest.mark.slow
def test_a_switchs_engine_is_an_end_and_the_command_and_the_report_show_it(tmp_path):
    folder = tmp_path / "run"
    flags = ["--size=32KiB", "--algo=switch", "--workers=0", "--set=telemetry.flows=xpu1-sw0"]
    assert "of xpu1->sw0" in cli("run", "plain", *flags, "--out", folder).stdout
    (path,) = cli_json("paths", folder, "--flow=sw*->nic1")["paths"]
    assert (path["payload_bytes"], path["hops"][0]["link"]) == (32768, "sw0->nic1")
    assert "of sw0-&gt;xpu1" in fabriclab.report(folder).page.read_text()
    assert fabriclab.replay(folder, workers=0).matches
    with pytest.raises(ConfigError, match="'xpu2->sw0' matches no watched flow"):
        fabriclab.paths(folder, flow="xpu2->sw0")


@pytest.mark.parametrize(
    ("flows", "options", "words"),
    [
        ("xpu0", {}, "is not a flow; name both ends"),
        ("xpu0->xpu99", {}, "'xpu99' matches no device"),
        ("xpu0->nic0", {}, "ends where it starts"),
        ("*", {"xpus": 65}, "over 4,096 pairs"),
        ("xpu0->xpu1", {"fidelity": "flow"}, "in-band telemetry.*timing"),
    ],
)
def test_what_cannot_be_watched_is_refused(flows, options, words):
    with pytest.raises(ConfigError, match=words):
        run(set={"telemetry.flows": flows}, **options)


@pytest.mark.parametrize(
    ("fidelity", "words"), [("full", "no flow was watched"), ("flow", "in-band telemetry")]
)
def test_a_run_with_no_records_says_how_to_get_them(tmp_path, fidelity, words):
    run(xpus=2, size=64, fidelity=fidelity, workers=0, out=tmp_path / "run")
    with pytest.raises(ConfigError, match=words):
        fabriclab.paths(tmp_path / "run")


@pytest.mark.slow
def test_the_paths_are_the_same_in_every_placement(tmp_path):
    job = ("*", [(0, 4, "64KiB"), (3, 4, "64KiB")], servers(spines=0), {"links.loss": 0.02})
    assert watched(tmp_path, *job)[1] == watched(tmp_path, *job, workers=3)[1] != []
