"""What judges and paces the repeated runs of a script. None of this needs PyTorch."""

import shlex
from types import SimpleNamespace

import pytest

from fabriclab.api.repeating import repeating_command
from fabriclab.nodes.script.checksums import checksums_of
from fabriclab.nodes.script.messages import Done, TorchCall
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.experiments import repeated_scripts
from fabriclab.orchestrator.experiments.drill.script_results import compare_calls
from tests.support import cli


def call(rank, name, given=None, got=None, peer=None):
    made = TorchCall(number=0, start_ps=0, name=name, group="0", ranks=(0, 1), peer=peer)
    made.parts = [given] if given else []
    return checksums_of(made, Done(0, [got] if got else []), rank)


def outcome(*, given=b"b", got=b"ab", buffer=b"?", sent=b"m", received=b"m", events=()):
    of_first = [call(0, "allreduce", b"a", got), call(0, "broadcast", b"r", b"r", 0)]
    of_second = [call(1, "allreduce", given, got), call(1, "broadcast", buffer, b"r", 0)]
    of_first.append(call(0, "send", sent, peer=1))
    of_second.append(call(1, "recv", got=received, peer=0))
    timeline = [SimpleNamespace(event=each) for each in events]
    return SimpleNamespace(
        script_calls={"job": [of_first, of_second]}, result=SimpleNamespace(timeline=timeline)
    )


@pytest.mark.parametrize(
    ("changes", "compared", "is_wrong", "is_different"),
    [
        ({}, 5, False, False),
        ({"buffer": b"never written"}, 5, False, False),
        ({"got": b"xx"}, 5, True, False),
        ({"received": b"x"}, 5, True, False),
        ({"given": b"c", "got": b"ac"}, 3, False, True),
        ({"sent": b"n", "received": b"n"}, 5, False, True),
        ({"got": b"xx", "events": [EventKind.RESTARTED]}, 0, False, False),
    ],
)
def test_a_result_is_wrong_only_if_the_inputs_were_the_same(changes, compared, is_wrong, is_different):
    found = compare_calls(outcome(**changes), outcome())
    assert (found.compared, bool(found.wrong), bool(found.different)) == (compared, is_wrong, is_different)


@pytest.mark.parametrize(("gigabytes", "runs"), [(1, 1), (7, 2), (100, 8)])
def test_no_more_scripts_run_at_once_than_memory_holds(monkeypatch, gigabytes, runs):
    monkeypatch.setattr(repeated_scripts, "available_memory", lambda: gigabytes * 10**9)
    monkeypatch.setattr(repeated_scripts, "demand_of", lambda *_: SimpleNamespace(scripts=2 * 10**9))
    run = SimpleNamespace(job_set=SimpleNamespace(runs_scripts=True), topology=None, fidelity=None)
    assert repeated_scripts.runs_at_once([run], cores=8) == runs


def test_a_scripts_run_is_repeated_by_torchrun():
    options = {"module": "a.b", "args": "--name 'x y'", "ranks": 2, "races": True}
    words = shlex.split(repeating_command("plain", options, 7))
    assert " ".join(words) == "fabriclab torchrun plain --ranks 2 --races --seed 7 -m a.b --name x y"
    assert words[-1] == "x y"


@pytest.mark.parametrize(("subject", "is_hinted"), [("--script", True), ("--program", False)])
def test_a_scripts_own_flag_is_sent_to_args(subject, is_hinted):
    done = cli("races", "plain", subject, "train.py", "--steps", "3")
    assert done.returncode == 2
    assert ("--args '" in done.stderr) == is_hinted
