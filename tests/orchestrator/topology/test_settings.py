"""What `check` says of settings that do not go together, and that all placements agree on the rest."""

import pytest

import fabriclab
from fabriclab.orchestrator.experiments.chaos.draws import Dice, draw_settings
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import EVERY_DEVICE, LEAF_SPINE, cli, cli_json, counted, fingerprint, write
from tests.traffic import PLAIN


def flags(settings):
    return [f"--set={each}" for each in settings.split()]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("links.flow_control=pfc links.headroom=8KiB switch.trim=false", "so PFC may drop"),
        ("transport.recovery=go-back-n", "spraying reorders frames"),
        ("switch.ecn=false", "nscc steers by marks"),
        ("switch.buffer=20KB", "nothing is marked"),
        ("transport.congestion=hpcc transport.telemetry=false", "hpcc steers by it"),
        ("links.flow_control=credits", "never trimmed"),
        ("links.ber=1e-5", "lose 28% of full frames"),
    ],
)
def test_check_warns_and_says_why(settings, words):
    (warning,) = cli_json("check", "htsim", *flags(settings))["warnings"]
    assert words in warning


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("links.optics=copper links.length=7m", "copper reaches 4 m, not 7"),
        ("links.length=7", "write it with mm"),
        ("links.optics=lop", "lpo"),
        ("switch.ecn=[9KB,1KB]", "[min, max]"),
        ("switch.ecn=true", "[min, max]"),
        ("links.credits=4KiB", "cannot hold two frames"),
        ("transport.congestion=dcqnc", "dcqcn"),
        ("transport.congestion=absent.py", "absent.py"),
        ("transport.congestion=empty.py", "defines no controller"),
        ("qos.classes=[{match:\tleaf0}]", "classes"),
    ],
)
def test_check_refuses_and_says_how_to_mend(tmp_path, settings, words):
    write(tmp_path, "empty.py", "window = 3")
    done = cli("check", "htsim", *flags(settings), cwd=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1) and words in done.stderr


def test_check_has_nothing_to_say_of_sound_settings_and_adds_up_the_optics():
    report = cli_json("check", "htsim", *flags("links.optics=fro links.fec=rs544 links.rate=400Gbps"))
    assert report["warnings"] == []
    assert report["optics"] == {
        "watts": 32 * 15,
        "cost": 32 / 2,
        "failures_per_year": pytest.approx(32 * 0.008),
    }


@counted(3, 300)
def test_placements_agree_under_any_mix_of_mechanisms(count):
    shape = {**LEAF_SPINE, "shape.xpus": 5}
    topology = load_topology(PLAIN, [(key, Document.of(value, "set")) for key, value in shape.items()])
    for number in range(count):
        settings = shape | draw_settings(Dice(6, number), topology)
        job = {"collective": ("alltoall", "allreduce")[number % 2], "size": "160KiB", "seed": number}
        job["faults"] = ["flap=leaf0-spine0,at=5us,duration=4us", "kill=spine1,at=20us,duration=9us"]
        placements = (0, EVERY_DEVICE if number % 4 else 3)
        packed, spread = (fabriclab.run(PLAIN, set=settings, workers=each, **job) for each in placements)
        assert fingerprint(packed) == fingerprint(spread), settings
