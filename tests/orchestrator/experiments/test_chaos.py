"""The campaign passes, takes every recovery path, and finds the bugs that are planted for it."""

import contextlib
import json
from collections import Counter

import msgspec
import pytest

from fabriclab.api.campaigns import plan_campaign
from fabriclab.api.listener import PYTHON
from fabriclab.nodes.services.base import descriptors, transfers
from fabriclab.nodes.services.offload import host_fallback
from fabriclab.orchestrator.experiments.chaos.campaign import RECOVERY_PATHS
from fabriclab.orchestrator.experiments.drill.checks import DrillReport
from fabriclab.orchestrator.experiments.drill.invariants import must_succeed
from fabriclab.orchestrator.experiments.drill.load import Amendments, load_drill, read_drills
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.manager.manager import Manager
from fabriclab.orchestrator.run.launch import RunOptions
from fabriclab.switchd.engine import engine, reductions
from fabriclab.transport import endpoint, receiver
from tests.support import ROOT, cli, cli_json, counted, write

MESHED = {
    "kind": "custom",
    "xpus": 6,
    "switches": ["a", "b", "c", "top"],
    "cables": [
        {"endpoints": cable.split("-")}
        for cables in (
            "nic0-a nic1-a nic1-b nic2-b nic3-b nic3-c nic4-c nic5-c",
            "nic5-nic0 a-b b-c a-top b-top c-top",
        )
        for cable in cables.split()
    ],
}
LEAVES = "--set=shape.kind=leaf-spine --set=shape.spines=2 --set=shape.xpus_per_leaf="
SHAPES = [
    "plain",
    "plain --set=shape.planes=2",
    "plain --set=shape.planes=3 --set=shape.parallel=2 --set=shape.xpus=12",
    f"plain {LEAVES}2",
    f"plain {LEAVES}3 --set=shape.parallel=2",
    "meshed.yaml",
]


@counted(36, 10_002)
def test_a_campaign_across_the_shapes_passes_and_takes_every_path(tmp_path, count):
    write(tmp_path, "meshed.yaml", json.dumps({"shape": MESHED}))
    taken = Counter()
    for seed, shape in enumerate(SHAPES):
        runs = count // len(SHAPES)
        report = cli_json("chaos", *shape.split(), "--runs", runs, "--seed", seed, cwd=tmp_path)
        assert (report["runs"], report["failures"]) == (runs, [])
        taken.update(report["paths"])
    only_with_relays = ("relayed", "xPU changed its way")
    missed = [path for path in RECOVERY_PATHS if not taken[path] and path not in only_with_relays]
    assert len(missed) <= (0 if count > 1000 else len(RECOVERY_PATHS) // 2), missed


def duplicates_not_suppressed(patch):
    real = receiver.Receiver.is_new
    patch(receiver.Receiver, "is_new", lambda self, psn: real(self, psn) or True)


def stale_epoch_accepted(patch):
    patch(endpoint.Endpoint, "_is_stale", lambda *_: False)


def crc_ignored(patch):
    real = endpoint.Endpoint.receive

    def trusting(self, frame, port):
        if len(frame.payload) > 100:
            frame.crc = endpoint.checksum(frame.header, frame.payload)
        real(self, frame, port)

    patch(endpoint.Endpoint, "receive", trusting)


def slot_reused_early(patch):
    real = reductions._Reduction.contribute

    def into_an_older_slot(self, peer, chunk, operand):
        position = self.members[peer].position
        real(self, peer, min(each for each, slot in self._slots.items() if position not in slot), operand)

    patch(reductions._Reduction, "contribute", into_an_older_slot)


def atomic_repeated(patch):
    real = endpoint.Endpoint.receive

    def repeating(self, frame, port):
        before = self._context.counters.duplicate_drops
        real(self, frame, port)
        if self._context.counters.duplicate_drops > before:
            peer, descriptor = (
                endpoint.HEADER.unpack_from(frame.header)[2],
                frame.header[endpoint.HEADER.size :],
            )
            with contextlib.suppress(msgspec.DecodeError):
                if isinstance(transfers._decode(descriptor).descriptor, descriptors.FetchAdd):
                    self._on_message(peer, descriptor, [frame.payload])

    patch(endpoint.Endpoint, "receive", repeating)


def input_dropped_with_the_result(patch):
    patch(host_fallback.HostFallback, "finish", lambda self, kept: self.drop(kept.key))


def slots_not_freed_with_their_reductions(patch):
    real = engine.Engine.start_afresh

    def leaking(self):
        before = getattr(self, "slots", None)
        real(self)
        if before and before.free:
            self.slots.free = before.free

    patch(engine.Engine, "start_afresh", leaking)


def no_rerouting(patch):
    patch(Manager, "_notify", lambda *_: None)


# How each shows. An engine that is handed a frame twice, or one of an old epoch, trips over it.
BUGS = {
    duplicates_not_suppressed: ("WrongResult", "Crash", "Leak"),
    stale_epoch_accepted: ("WrongResult", "Deadlock", "Crash", "Leak"),
    crc_ignored: "WrongResult",
    slot_reused_early: ("WrongResult", "Crash"),
    atomic_repeated: "WrongResult",
    input_dropped_with_the_result: "Deadlock",
    slots_not_freed_with_their_reductions: "Leak",
    no_rerouting: ("Deadlock", "PeerUnreachable", "Leak"),
}


def passes(path):
    (drill,) = read_drills(str(path), Amendments(RunOptions(seed=None, workers=0)))
    try:
        outcome = drill.run.execute()
    except Exception:
        return False
    return all(check.ok for check in DrillReport(drill, outcome, outcome).checks() if check.name != "fault")


SLOW_TO_FIND = (
    stale_epoch_accepted,
    slot_reused_early,
    slots_not_freed_with_their_reductions,
    atomic_repeated,
)


@pytest.mark.parametrize(
    "plant",
    [pytest.param(bug, marks=pytest.mark.soak if bug in SLOW_TO_FIND else pytest.mark.slow) for bug in BUGS],
)
def test_a_planted_bug_is_found_and_shrunk_to_a_drill_that_shows_it(plant, tmp_path):
    campaign = plan_campaign("plain", {"set": {"shape.planes": 2}}, PYTHON)
    with pytest.MonkeyPatch.context() as monkeypatch:
        plant(monkeypatch.setattr)
        small = campaign.shrunk(next(report for report in map(campaign.run, range(200)) if report.violation))
        assert small.violation.kind.startswith(BUGS[plant]) and len(small.scenario["faults"]) <= 3
        drill = campaign.save(small, tmp_path)
        assert not passes(drill)
    assert passes(drill)


@pytest.mark.parametrize(
    ("faults", "owed"),
    [
        (["kill=sw0"], True),
        (["kill=sw0", "down=nic1->sw1,at=1us"], False),
        (["kill=sw0", "flap=nic1-sw1,duration=4ms"], True),
        (["kill=sw0", "blackhole=sw1,duration=6ms"], False),
        (["down=nic0-sw0", "down=nic1-sw1"], False),
        (["kill=xpu2"], True),
        (["kill=xpu1"], False),
    ],
)
def test_the_judge_demands_success_only_where_a_path_was_left_or_healed_in_time(faults, owed):
    keys = {
        "topology": "plain",
        "set": {"shape.planes": 2},
        "job": {"ranks": 2, "size": 8192},
        "faults": faults,
    }
    run = load_drill("judged", Document.of(keys, "test"), ROOT, Amendments(RunOptions(workers=0))).run
    assert must_succeed(run, run.execute()) == owed


@pytest.mark.slow
def test_the_race_in_the_example_is_found_and_its_mend_passes(tmp_path):
    job = ["plain", "--program", ROOT / "examples/race.py", "--ranks=3"]
    assert cli("run", *job, "--workers=0").returncode == 0
    done = cli("chaos", *job, "--runs=20", "--json", cwd=tmp_path)
    failure = json.loads(done.stdout)["failures"][0]
    assert done.returncode == 1 and "the flag came before the data" in failure["message"]
    drill = cli("drill", failure["drill"], "--workers=0", cwd=tmp_path)
    assert drill.returncode == 1 and "the flag came before the data" in drill.stdout
    assert cli("drill", failure["drill"], "--workers=0", "--param=mended=true", cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_shards_and_cores_share_out_the_same_runs(tmp_path):
    def paths(*flags):
        return Counter(cli_json("chaos", "plain", "--runs=9", "--ranks=3", *flags, cwd=tmp_path)["paths"])

    assert paths("--cores=1") == paths("--shard=1/2") + paths("--shard=2/2") != Counter()


@pytest.mark.parametrize(
    ("source", "flags", "kind"),
    [
        ("await xpu.barrier(); return xpu.now", ["--same-results"], "WrongResult"),
        ("while xpu.rank: pass", ["--stall-limit=20ms", "--runs=1"], "TimeLimit"),
    ],
)
@pytest.mark.slow
def test_a_users_program_can_be_held_to_its_results_and_cannot_hang_the_campaign(
    tmp_path, source, flags, kind
):
    program = write(tmp_path, "p.py", f"async def main(xpu):\n    {source}")
    report = cli_json("chaos", "plain", "--ranks=2", "--runs=6", "--program", program, *flags, cwd=tmp_path)
    assert {failure["type"] for failure in report["failures"]} == {kind}


@pytest.mark.slow
def test_a_users_algorithm_is_tried_on_the_collectives_that_it_defines(tmp_path):
    assert (
        cli("chaos", "plain", "--runs=6", "--algo", ROOT / "examples/one_shot.py", cwd=tmp_path).returncode
        == 0
    )
    wrong = write(tmp_path, "wrong.py", "async def broadcast(group, x, root, state):\n    return x")
    report = cli_json("chaos", "plain", "--runs=3", "--algo", wrong, cwd=tmp_path)
    assert report["failures"][0]["type"] == "WrongResult"


@pytest.mark.parametrize(
    "flags",
    [
        "--runs=0",
        "--shard=3/2",
        "--shard=x",
        "--algo=rink",
        "--program=no.py",
        "--ranks=9",
        "--out=/dev/null/x",
    ],
)
def test_bad_flags_launch_nothing(tmp_path, flags):
    done = cli("chaos", "plain", flags, cwd=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines()), list(tmp_path.iterdir())) == (2, 1, [])
