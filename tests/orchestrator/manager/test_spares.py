"""Whole servers in reserve, and which spare takes which rank."""

import pytest

import fabriclab
from fabriclab import ConfigError
from tests.support import ROOT, cli_json, fingerprint, servers

ELASTIC = str(ROOT / "drills/programs/elastic.py")


def devices(result):
    return [rank["device"] for rank in result["ranks"]]


def xpus(*numbers):
    return [f"xpu{number}" for number in numbers]


def after(*killed, topology=None, **options):
    faults = [{"kill": list(killed), "step": 1}]
    if "job" not in options:
        options["program"] = ELASTIC
    return fabriclab.run(topology or servers(9, 3), faults=faults, workers=0, **options)


def test_a_dead_servers_ranks_go_to_one_spare_server_though_single_spares_come_first():
    assert devices(after("host0", spares=2, spare_servers=1)) == xpus(6, 7, 8, 3)


def test_each_rank_keeps_its_rail():
    job = {"name": "a", "program": ELASTIC, "xpus": [2, 1, "host1", "host2"], "spare_servers": 1}
    assert devices(after("host0", job={"jobs": [job]})) == xpus(8, 7, 3, 4, 5)


def test_two_dead_servers_take_one_each():
    result = after("host0", "host1", topology=servers(10, 2), spare_servers=2)
    assert devices(result) == xpus(6, 7, 8, 9, 4, 5)


def test_a_single_xpu_takes_the_spare_of_its_own_domain():
    job = {"name": "a", "program": ELASTIC, "xpus": [0, 1, 3, 4, 2, 5], "spares": 2}
    assert devices(after("xpu3", job={"jobs": [job]})) == xpus(0, 1, 5, 4)


def test_a_spare_server_is_broken_up_only_when_no_single_spare_is_left():
    job = {"name": "a", "program": ELASTIC, "xpus": [0, 1, 2, "host1", 8], "spares": 4}
    assert devices(after("xpu1", job={"jobs": [job]})) == xpus(0, 8, 2)
    assert devices(after("xpu1", spare_servers=1)) == xpus(0, 7, 2, 3, 4, 5)


def test_a_job_file_takes_its_spare_servers_from_the_last_that_are_free():
    jobs = [
        {"name": "a", "program": ELASTIC, "xpus": 4, "spare_servers": 1},
        {"name": "b", "collective": "barrier"},
    ]
    assert devices(after("host0", job={"jobs": jobs})) == xpus(6, 7, 8, 3, 4, 5)


def test_the_flag_gives_a_run_that_its_folder_replays(tmp_path):
    flags = ["--set", "shape.xpus=6", "--set", "shape.xpus_per_host=2", "--workers", "0"]
    flags += ["--program", ELASTIC, "--spare-servers", "1", "--fault", "kill=host1,step=1"]
    first = cli_json("run", "dgx-h100", *flags, "--out", tmp_path / "run")
    assert devices(first) == xpus(0, 1, 4, 5)
    assert fingerprint(cli_json("replay", tmp_path / "run", "--workers", "0")) == fingerprint(first)


@pytest.mark.parametrize(
    ("topology", "options", "message"),
    [
        ("plain", {"spare_servers": 1}, "spare_servers: only scale_up or a rail shape has servers"),
        (servers(), {"spare_servers": 2}, "leaves none of the 2 servers"),
        (servers(), {"spare_servers": 1, "ranks": 4}, "whole servers that are left number 0"),
        (
            servers(),
            {"job": {"jobs": [{"name": "a", "xpus": "xpu0..4", "spare_servers": 1}]}},
            "must be whole",
        ),
        (
            servers(),
            {"job": {"jobs": [{"name": "a", "xpus": "host1", "spare_servers": 1}]}},
            "no xPU for a rank",
        ),
    ],
)
def test_servers_that_cannot_be_held_are_refused(topology, options, message):
    with pytest.raises(ConfigError, match=message):
        fabriclab.run(topology, workers=0, **options)
