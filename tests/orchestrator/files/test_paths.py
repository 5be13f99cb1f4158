"""Which file a name or a path stands for, and which layer gave a key."""

import json
from pathlib import Path

import pytest

import fabriclab
from fabriclab.api.inputs import assignments
from fabriclab.orchestrator.experiments.drill.load import Amendments, read_drills
from fabriclab.orchestrator.files import kinds
from fabriclab.orchestrator.run.launch import RunOptions
from fabriclab.orchestrator.topology.faults.entries import parse_fault
from fabriclab.orchestrator.topology.loading.load import changed_topology, load_topology
from fabriclab.orchestrator.topology.schema import TopologyFile

DRILL = "topology: plain\njob: {size: 8}\n"
GBPS = 10**9
NS = 1000


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Writes files, by their paths from the current folder, which is new."""
    monkeypatch.chdir(tmp_path)

    def write_all(texts):
        for name, text in texts.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    return write_all


def topology(name, *changes):
    return load_topology(name, assignments("--set", changes))


def drills(name, *changes, faults=()):
    faults = [parse_fault(each, "--fault") for each in faults]
    return read_drills(
        name, Amendments(RunOptions(workers=0), changes=assignments("--set", changes), faults=faults)
    )


def names(name):
    return [drill.name for drill in drills(name)]


def at_rate(gigabits):
    return f"links: {{rate: {gigabits}Gbps}}\n"


def test_a_file_of_the_right_kind_wins_over_a_bundled_name_and_shows_its_path(files):
    files({"upn512": f"profile: upn512\n{at_rate(7)}", "incast/a.yaml": DRILL, "dead-plane": DRILL})
    files({"t.yaml": "profile: upn512\n"})
    own = topology("upn512")
    assert (own.name, own.links[0].rate, own.links[0].optics) == ("./upn512", 7 * GBPS, "lpo")
    assert names("incast") == ["./incast/a.yaml"] and names("dead-plane") == ["./dead-plane"]
    above = topology("t.yaml")
    assert above.links[0].rate == 7 * GBPS and "using ./upn512" in above.notes[0]


@pytest.mark.parametrize(
    "texts",
    [
        {
            "upn512/run.json": "{}",
            "incast/run.json": "{}",
            "incast/result.json": "{}",
            "incast/d.yaml": DRILL,
        },
        {"upn512": DRILL, "incast": at_rate(7)},
        {"upn512": "", "incast": "passed     incast: 7 flows\n"},
        {"upn512": "\0", "incast/t.yaml": at_rate(7)},
    ],
)
def test_anything_else_shadows_nothing(files, texts):
    files(texts)
    assert (topology("upn512").name, names("incast")) == ("upn512", ["incast"])


def test_a_broken_file_of_the_right_kind_is_refused_and_not_passed_over(files):
    files(
        {"upn512": "links: {rate: 7Gbps\n", "a/d.yaml": "topology: [plain\n", "b/d.yaml": "topolgy: plain\n"}
    )
    for load in (lambda: topology("upn512"), lambda: drills("a"), lambda: drills("b")):
        with pytest.raises(fabriclab.ConfigError, match=r"^(upn512|./d\.yaml):\d"):
            load()


def test_the_keys_that_tell_a_topology_are_those_of_the_schema():
    assert set(TopologyFile.model_fields) - {"version", "faults"} == kinds.TOPOLOGY_KEYS


def test_a_bundled_or_recorded_topology_takes_no_profile_from_the_current_folder(files):
    before = topology("upn512")
    files({"upn512": "links: {jitter: 5ns}\n", "plain": "links: {jitter: 5ns}\n"})
    assert changed_topology(before).links == before.links
    assert topology("upn512-512", "shape.xpus=2").links[0].jitter == 0
    assert load_topology({}).links[0].jitter == 0


@pytest.mark.parametrize(
    "keys",
    ["topology: {profile: p.yaml}", "topology: plain\nset: {profile: p.yaml}", "topology: sub\\t.yaml"],
)
def test_a_drills_paths_lead_from_its_folder(files, keys):
    files({"suite/d.yaml": keys, "suite/p.yaml": at_rate(7), "p.yaml": at_rate(9)})
    files({"suite/sub/t.yaml": "profile: ..\\p.yaml\n"})
    assert drills("suite/d.yaml")[0].run.topology.links[0].rate == 7 * GBPS
    assert drills("suite/d.yaml", "profile=p.yaml")[0].run.topology.links[0].rate == 9 * GBPS


def test_a_flags_path_leads_from_the_current_folder_and_any_other_is_announced(files):
    controller = "import fabriclab\nclass Mine(fabriclab.CongestionController): ...\n"
    files({"suite/t.yaml": "version: 1\n", "suite/p.yaml": at_rate(7), "p.yaml": at_rate(9)})
    files({"suite/c.py": controller, "c.py": controller})
    near = topology("suite/t.yaml", "profile=./p.yaml", "transport={congestion: c.py}")
    assert (near.links[0].rate, near.controller.path, near.notes) == (9 * GBPS, "c.py", [])
    Path("p.yaml").unlink()
    far = topology("suite/t.yaml", "profile=./p.yaml")
    assert far.links[0].rate == 7 * GBPS and "so suite/p.yaml is used" in far.notes[0]


def test_a_drill_says_what_it_took_from_the_current_folder(files):
    files({"s/d.yaml": "topology: t.yaml\njob: {program: p.py}\n", "t.yaml": at_rate(7)})
    files({"p.py": "async def main(xpu): ..."})
    assert drills("s")[0].run.topology.notes == [
        "s/d.yaml:1: topology: there is no s/t.yaml, so ./t.yaml is used",
        "s/d.yaml:2: job.program: there is no s/p.py, so ./p.py is used",
    ]


def test_a_folder_is_searched_to_the_bottom_for_drills_alone(files):
    others = {
        "s/._a.yaml": "\0\5\26\7",
        "s/.git/x.yaml": DRILL,
        "s/fabric.yaml": at_rate(7) + "faults: []\n",
        "s/jobs.yaml": "jobs: [{name: a}]\n",
        "s/empty.yaml": "# nothing yet\n",
        "s/chart.yaml": "{{ if .Values }}\nkind: Pod\n---\n",
        "s/lab.clab.yml": "name: lab\ntopology: {nodes: {}}\n",
        "s/out/run.json": "{}",
        "s/out/result.json": "{}",
        "s/out/d.yaml": DRILL,
    }
    files({"s/a.yaml": "topology: fabric.yaml\n", "s/sub/deep/a.YML": DRILL, **others})
    Path("s/sub/loop").symlink_to("..")
    assert names("s") == ["a", "sub/deep/a"]
    with pytest.raises(fabriclab.ConfigError, match="is a run folder"):
        drills("s/out")


def test_a_programs_path_may_have_backslashes(files):
    files(
        {
            "s/d.yaml": "topology: plain\njob: {program: .\\code\\p.py}\n",
            "s/code/p.py": "async def main(xpu): ...",
        }
    )
    assert drills("s")[0].run.job_set.lone_program.file.path == str(Path("s/code/p.py").absolute())


@pytest.mark.parametrize("expect", ["slowdown: {max: 1.5}", "same_results: true", "recovery: {max: 1ms}"])
def test_what_needs_a_fault_is_refused_without_one(files, expect):
    files({"d.yaml": f"{DRILL}faults:\n#  - kill=sw0\nexpect:\n  {expect}\n"})
    with pytest.raises(
        fabriclab.ConfigError, match=rf"^d.yaml:6: expect.{expect.split(':')[0]}: .* there is none"
    ):
        drills("d.yaml")
    assert drills("d.yaml", faults=["kill=sw0"])


@pytest.mark.parametrize("key", ["ranks", "spares"])
def test_a_drill_may_not_give_two_counts(files, key):
    files({"d.yaml": f"topology: plain\n{key}: 2\njob: {{{key}: 4}}\n"})
    with pytest.raises(
        fabriclab.ConfigError, match=rf"d.yaml:3: job.{key}: contradicts '{key}: 2' at d.yaml:2"
    ):
        drills("d.yaml")
    files({"d.yaml": f"topology: plain\n{key}: 2\njob: {{{key}: 2}}\n"})
    assert getattr(drills("d.yaml")[0].run.job_set.lone_job, key) == 2


@pytest.mark.parametrize(
    "changes",
    [
        ["links.delay=5us", "links.length=1m"],
        ["links.length=1m", "links.delay=5us"],
        ["links={delay: 5us, length: 1m}"],
        ["overrides=[{match: '*', set: {delay: 5us, length: 1m}}]"],
        ["shape.kind=torus", "shape.dims=[4, 2]", "shape.dimensions=3"],
    ],
)
def test_one_command_may_not_contradict_itself(changes):
    with pytest.raises(fabriclab.ConfigError, match=r"^--set .*, but .*\(--set .*leave one out"):
        topology("plain", *changes)


def test_a_file_may_hold_both_and_a_higher_layer_replaces_either(files):
    both = "links: {delay: 5us, length: 1m}\n"
    files({"t.yaml": both, "d.yaml": "topology: plain\nset: {links.delay: 5us}\n"})
    assert (
        topology("t.yaml").links[0].delay == 5000 * NS
        and "t.yaml:1: links.length" in topology("t.yaml").notes[0]
    )
    assert topology("t.yaml", "links.length=2m").links[0].delay == pytest.approx(10 * NS, rel=0.02)
    assert drills("d.yaml", "links.length=2m")[0].run.topology.links[0].delay == pytest.approx(
        10 * NS, rel=0.02
    )
    assert topology("upn512", "links.delay=5us").notes == []
    assert topology("plain", "links.delay=5us", "links.length=1km").notes == []
    files({"u.yaml": "profile: rocev2\nshape: {uplinks: {delay: 5us}}\n"})
    assert topology("u.yaml", "shape.uplinks.length=2m").links[-1].delay == pytest.approx(10 * NS, rel=0.02)


def test_a_topology_knows_where_the_user_gave_a_key(files):
    overrides = json.dumps([{"match": "sw0", "set": {"trim": True}}])
    files({"p.yaml": "profile: upn512\nlinks: {credits: 64KiB}\n"})
    files({"t.yaml": f"profile: p.yaml\noverrides: {overrides}\n"})
    given_at = topology("t.yaml", "links.headroom=1KiB").given_at
    assert given_at("links", "credits") == "p.yaml:2"
    assert given_at("overrides", 0, "set", "trim") == "t.yaml:2"
    assert given_at("links", "headroom") == "--set links.headroom=1KiB"
    assert given_at("links", "rate") is None and given_at("links", "flit") is None
    assert topology("htsim").given_at("links", "rate") is None
    assert changed_topology(topology("t.yaml")).given_at("links", "credits") is None
