import contextlib
import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

import fabriclab
from fabriclab import ConfigError
from fabriclab.orchestrator.topology.keys.patterns import match_channels
from fabriclab.orchestrator.topology.loading import breadth
from fabriclab.orchestrator.topology.loading.load import load_topology
from fabriclab.orchestrator.topology.schema import json_schema
from tests.support import ROOT, write

FULL = """\
version: 1
profile: plain
shape: {kind: single-tier, xpus: 4, planes: 2}
links:
  rate: 100 Gb/s
  delay: 1.5 µs
  loss: 1e-3
overrides:
  - {match: "*-sw1", set: &slow {rate: 50Gbps}}
  - {match: [nic1..2->sw0], set: {<<: *slow, loss: 2%}}
  - {match: sw1-nic3, set: {rate: 25Gbps}}
  - {match: sw1, set: {reduce_slots: 0}}
faults:
  - {at: 2us, flap: nic3-sw0, duration: 5us}
"""


def test_overrides_apply_in_order_over_the_file_and_its_profile(tmp_path):
    topology = load_topology(write(tmp_path, "t.yaml", FULL))
    links = {topology.wiring.channel_name(channel): link for channel, link in enumerate(topology.links)}
    gbps = {name: link.rate // 10**9 for name, link in links.items()}
    assert [gbps[name] for name in ("nic0->sw0", "sw1->nic0", "nic2->sw0", "sw0->nic2", "nic3->sw1")] == [
        100,
        50,
        50,
        100,
        25,
    ]
    assert (links["nic1->sw0"].loss, links["nic0->sw0"].loss, links["nic0->sw0"].delay) == (
        0.02,
        0.001,
        1_500_000,
    )
    assert [switch.reduce_slots for switch in topology.switches.values()] == [256, 0]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", " \t\n\n").encode(),
        lambda text: text.replace("rate: ", "Rate:\t").replace("single-tier", "Single-Tier").encode(),
        lambda text: text.replace("nic", "NIC").replace("links", "LINKS").encode(),
        lambda text: (text + "---\n").encode(),
        lambda text: text.replace("100 Gb/s", "100G").replace("links:", "\u200blinks:\u200b").encode(),
        lambda text: ("x-rate: &rate 100Gbps\n" + text.replace("100 Gb/s", "*rate")).encode(),
        lambda text: ("---\n" + text + "switch:\n").replace(" ", "\u00a0").encode(),
    ],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, saved):
    (tmp_path / "saved.yaml").write_bytes(saved(FULL))
    plain, other = load_topology(write(tmp_path, "t.yaml", FULL)), load_topology(tmp_path / "saved.yaml")
    assert (other.links, other.switches, other.faults[0].channels) == (
        plain.links,
        plain.switches,
        plain.faults[0].channels,
    )


@pytest.mark.parametrize(
    ("shape", "switches", "cables"),
    [
        ({"xpus": 5, "planes": 3, "parallel": 2}, 3, 30),
        ({"kind": "leaf-spine", "xpus": 7, "xpus_per_leaf": 3, "spines": 2, "parallel": 2}, 5, 7 + 12),
        ({"kind": "custom", "xpus": 2, "cables": [{"endpoints": ["nic0", "nic1"]}] * 2}, 0, 2),
        ({"kind": "custom", "xpus": 1, "cables": []}, 0, 0),
    ],
)
def test_shapes_have_their_parts_and_run(shape, switches, cables):
    wiring = load_topology({"shape": shape}).wiring
    assert (len(wiring.switches), wiring.cables) == (switches, cables)
    assert fabriclab.run({"shape": shape}, size="64KiB").ok


def test_a_custom_chain_routes_through_switches_and_keeps_each_cables_keys(tmp_path):
    ends = [
        ("nic0", "tor_a"),
        ("tor_a", "Core"),
        ("core", "tor_b"),
        ("tor_b", "nic1"),
        ("nic2", "tor_a"),
        ("nic2", "tor_b"),
    ]
    cables = [{"endpoints": list(pair), "delay": f"{10 * 2**i}us"} for i, pair in enumerate(ends)]
    shape = {"kind": "custom", "xpus": 3, "switches": ["tor_a", "tor_b", "Core"], "cables": cables}
    result = fabriclab.run({"shape": shape}, flows=write(tmp_path, "f.csv", "src,dst,size\n0,1,8"))
    assert result.flows[0].end_us == pytest.approx(2 * (10 + 20 + 40 + 80 + 3 * 0.25 + 2 * 0.2), abs=0.05)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("sw0-nic3:1", {"nic3->sw0:1", "sw0->nic3:1"}),
        ("nic1->sw0", {"nic1->sw0", "nic1->sw0:1"}),
        ("nic9..10->sw*:0", {"nic9->sw0", "nic10->sw0"}),
        ("sw*->nic10..nic11:1..1", {"sw0->nic10:1", "sw0->nic11:1"}),
        ("sw0 -> nic1*:0", {"sw0->nic1", "sw0->nic10", "sw0->nic11"}),
    ],
)
def test_patterns(pattern, names):
    wiring = load_topology({"shape": {"xpus": 12, "parallel": 2}}).wiring
    assert {wiring.channel_name(channel) for channel in match_channels(wiring, [pattern])} == names


CUSTOM = "shape:\n  kind: custom\n  xpus: 3\n  switches: [a]\n  cables:\n"
ALIASES = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{', '.join(['*' + before] * 9)}]\n"
    for before, name in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("links:\n  rate: 1Gbps\n  dealy: 1us", ":3: links.dealy: unknown key; did you mean 'delay'?"),
        ("loss: 0.1", ":1: loss: unknown key; it belongs under 'links'"),
        ("links:\n  loss: 0\n  Loss: 0.1", ":3: links.loss: duplicate key, also on line 2"),
        ("links:\n  delay: 100", ":2: links.delay: 100 has no unit; write a time such as 100ns"),
        ("links: {loss: 2}", ":1: links.loss: 2 is not a probability"),
        ("links: {loss: }", ":1: links.loss: an empty value is not a probability"),
        ("links: 5", ":1: links: expected keys and values"),
        ("faults:\n- down: nic0-sw0\n- down: nic9-sw0", ":3: faults[1].down: 'nic9-sw0' matches no link"),
        ("faults:\n- flap: nic0-sw0", ":2: faults[0].duration: is missing"),
        ("faults:\n- {down: sw0}", "as in sw0-*"),
        ("faults:\n- {down: nic0-sw0, duration: 1us}", "it is for flap, degrade"),
        ("faults:\n- {drop: nic0-sw0}", "name one direction"),
        ("faults:\n- {flap: nic0-sw0, duration: 2us, every: 1us}", "longer than duration"),
        ("overrides:\n- {match: *-sw0, set: {loss: 0}}", "put quotes around"),
        ("overrides:\n- {match: nic0-sw0, set: {buffer: 1M}}", "matches no switch"),
        (CUSTOM + "  - endpoints: [a, a]", ":6: shape.cables[0].endpoints: the cable joins a to itself"),
        (
            CUSTOM + "  - endpoints: [nic0, a]\n  - endpoints: [nic2, a]",
            ":5: shape.cables: xpu1 has no path to",
        ),
        (CUSTOM + "  - endpoints: [nic0, nic1]\n  - endpoints: [nic1, nic2]", "has no path"),
        (CUSTOM + "  - endpoints: [xpu0, a]", "did you mean 'nic0'?"),
        (CUSTOM.replace("[a]", "[tor-a]"), ":4: shape.switches[0]: 'tor-a' cannot be a name"),
        ("shape: {kind: leaf-spine, spines: 2}", "shape.xpus_per_leaf: is missing"),
        ("shape: {spines: 2}", "is not a key of a single-tier shape"),
        ("shape: {xpus: true}", "expected a whole number"),
        ("shape: {xpus: 1000000000}", "from 1 to 32,768"),
        ("shape: {xpus: 30000, planes: 100}", "the limit is 262,144"),
        ("switch: {buffer: 1KiB}", "cannot hold one frame"),
        ("links.rate: 1Gbps", ":1: links.rate: unknown key; a key with a dot is for --set"),
        (
            "base: &b {loss: 0}\nlinks: *b",
            ":1: base: unknown key; if it only holds an anchor, call it 'x-base'",
        ),
        ("faults:\n- down=nic0-sw0,at=1us", "in a file write {down: nic0-sw0, at: 1us}"),
        ("faults:\n- down: nic0\u2013sw0", "has a typographic en dash"),
        ("profile: \u201cplain\u201d", ":1: profile: \u201cplain\u201d has curly quotes"),
        ("links: {delay: 1,5us}", ":1: links.delay: the comma in 1,5us ends the value"),
        ("switch: {buffer: 1,048,576}", ":1: switch.buffer: the comma in 1,048 ends the value"),
        ("links:\n  rate: 0x" + "f" * 5000, ":2: links.rate: the number has over 3,000 digits"),
        ("links: {loss: 0}\n---\nlinks: {loss: 1}", ":3: a second document"),
        ("faults:\n- {flap: nic0-sw0, duration: 1ps, every: 2ps}", "every: must be 200ns or more"),
        ("faults:\n- down: nic4..8-sw0", "'nic4..8' goes past the last, nic7"),
        ("faults:\n- down: nic0-sw0:0..1", "':0..1' goes past the last, :0"),
        ("faults:\n- kill: xpu4..15", "'xpu4..15' goes past the last, xpu7; keep the range within 0..7"),
        ("faults:\n- kill: xpu3..1", "runs backwards; write 1..3"),
        ("faults:\n- kill: xpu0..nic3", "runs from one kind of name to another"),
        ("faults:\n- kill: xpu0-3", "write a range as xpu0..3"),
        ("overrides:\n- {match: sw0..1, set: {buffer: 1M}}", "goes past the last, sw0"),
        ("qos: {classes: [{}, {match: nic7..9}]}", "goes past the last, nic7"),
        ("devices: [{match: '*0..8', firmware: '1'}]", "goes past the last, nic7"),
        ("version: 2", "reads version 1"),
        ("profile: upn215", "did you mean 'upn512'?"),
        ("", ":1: the file is empty"),
        ("# only a comment", "the file is empty"),
        ("- a list", "expected 'key: value' lines"),
        ("links:\n\trate: 1Gbps", ":2: is not valid YAML"),
        ("links: !!python/object/apply:os.getcwd []", "is not supported"),
        (ALIASES, "aliases expand to more than"),
        ("a: &a [*a]", "holds itself"),
        ("a: " + "[" * 100_000, "nested more than"),
        ("a:\n " + "- " * 5000 + "x", "nested more than"),
        ("\0\1", "is not a text file"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_gets_one_line_with_its_place_and_mend(tmp_path, text, message):
    path = write(tmp_path, "bad.yaml", text)
    with pytest.raises(ConfigError) as caught:
        load_topology(path)
    assert message in str(caught.value)
    assert str(caught.value).startswith(f"{path}:")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("section", "entry", "matches"),
    [
        ("overrides", {"match": "*", "set": {"loss": 0}}, 16),
        ("faults", {"degrade": "*", "set": {"loss": 0.1}}, 16),
        ("faults", {"blackhole": "sw0"}, 1 + 8),
        ("devices", {"match": "nic*", "firmware": "1"}, 8),
    ],
)
def test_entries_times_their_matches_are_bounded(monkeypatch, section, entry, matches):
    monkeypatch.setattr(breadth, "MAX_MATCHES", 1000)
    assert load_topology({section: [entry] * (950 // matches)}).links
    with pytest.raises(ConfigError, match=rf"{section}\[\d+\]: the patterns up to here match over 1,000"):
        load_topology({section: [entry] * (1050 // matches)})


@pytest.mark.slow
@settings(max_examples=400)
@given(st.integers(0, len(FULL)), st.integers(0, 12), st.text(":-,[]{}&*!|>'\"%@ \n\t0e.?<~ax", max_size=4))
def test_a_damaged_file_loads_or_is_refused_but_never_crashes(tmp_path, at, cut, put):
    with contextlib.suppress(ConfigError):
        assert load_topology(write(tmp_path, "t.yaml", FULL[:at] + put + FULL[at + cut :])).links


def test_the_shipped_schema_is_current_and_tells_good_files_from_bad():
    schema = json.loads((ROOT / "topologies/topology.schema.json").read_text())
    assert schema == json_schema(), "run: fabriclab schema > topologies/topology.schema.json"
    validator, yaml = jsonschema.Draft202012Validator(schema), YAML(typ="safe", pure=True)
    for text in (FULL, *(path.read_text() for path in ROOT.glob("topologies/**/*.yaml"))):
        validator.validate(yaml.load(text))
    for text in ("links: {dealy: 1us}", "links: {delay: 100}", "links: {loss: 2}", "shape: {kind: ring}"):
        assert not validator.is_valid(yaml.load(text))
