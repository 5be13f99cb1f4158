import time

from fabriclab.cli.shared import long_work
from tests.support import ROOT, cli, cli_json


def test_long_work_is_announced_and_short_work_is_not(monkeypatch, capsys):
    with long_work.saying_if_long("reading"):
        pass
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(long_work, "_SECONDS_BETWEEN", 0.01)
    said = ""
    deadline = time.monotonic() + 60
    with long_work.saying_if_long("reading"):
        while "\n" not in said and time.monotonic() < deadline:
            sum(range(1_000_000))
            said += capsys.readouterr().err
    assert said.startswith("still reading, after ")


def test_check_says_that_a_topology_brings_code():
    controller = ROOT / "examples/delay_controller.py"
    arguments = ("check", "plain", "--set", f"transport.congestion={controller}")
    assert "delay_controller.py: a user's code" in cli(*arguments).stdout
    assert cli_json(*arguments)["controller"].endswith("delay_controller.py")
