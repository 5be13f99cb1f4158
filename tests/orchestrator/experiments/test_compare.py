"""`fabriclab compare`, against closed forms and against `run`."""

import csv
import io
import json
import statistics

import pytest

import fabriclab
from fabriclab.cli import main
from fabriclab.orchestrator.run.launch import Run
from tests.support import cli, write

SMALL = ("--size=16KiB", "--set=shape.xpus=4")
# 4 xPUs at 400G: two 800G LPO links, and as many ports on NICs and on the switch.
WATTS, COST = 2 * (15 + 7.8 + 14.3), 2 * (0.7 + 0.1 + 0.3)


@pytest.fixture
def compare(capfd):
    def invoke(*arguments, status=0, cores=1):
        try:
            main.fabriclab(["compare", *map(str, arguments), f"--cores={cores}"], standalone_mode=False)
            got = 0
        except SystemExit as stop:
            got = stop.code
        assert got == status
        return capfd.readouterr().out

    return invoke


@pytest.fixture
def rows(compare):
    def strictly(*arguments, **options):
        document = json.loads(compare(*arguments, "--json", **options), parse_constant=pytest.fail)
        assert (document["version"], document["ok"]) == (1, not options.get("status"))
        return document["rows"]

    return strictly


def test_a_row_follows_from_the_run_and_the_bill(rows):
    (row,) = rows("upn512", *SMALL, "--iters=3")
    result = fabriclab.run("upn512", size="16KiB", iters=3, set={"shape.xpus": 4})
    step = statistics.fmean(result.steps_us)
    bus = 16_384 / step / 1000 * 2 * 3 / 4
    expected = {
        "cabled_Gbps_per_xpu": 400,
        "Gbps_per_xpu": 16_384 * 8 / step / 1000,
        "time_us": result.time_us,
        "p99_us": max(result.steps_us),
        "busbw_GBps": bus,
        "watts": WATTS,
        "cost": COST,
        "watts_per_GBps": WATTS / (4 * bus),
        "cost_per_GBps": COST / (4 * bus),
        "joules_per_step": WATTS * step / 1e6,
        "cost_us_per_step": COST * step,
        "failures_per_year": 4 * 0.0027,
    }
    assert {key: row[key] for key in expected} == pytest.approx(expected)
    assert (row["digests"], row["slowdown"], row["spread"]) == ([result.digest], None, None)


def test_sweeps_multiply_and_linear_optics_save_what_is_published(rows):
    found = rows("upn512", "--set=shape.xpus=2", "--sweep=size=4,8KiB", "--sweep=links.optics=fro,lpo,npo")
    assert [tuple(row["sweep"].values()) for row in found] == [
        (size, optics) for size in ("4", "8KiB") for optics in ("fro", "lpo", "npo")
    ]
    fro, lpo, npo, larger, *_ = found
    # 110 ns on each of the four cables that a switch reduction waits for.
    assert fro["time_us"] - lpo["time_us"] == pytest.approx(4 * 0.110)
    assert larger["time_us"] > fro["time_us"]
    assert lpo["optics_watts"] / fro["optics_watts"] == 0.5
    assert npo["optics_cost"] / fro["optics_cost"] == pytest.approx(0.63)


def test_algorithms_parameters_and_bracketed_values_can_be_swept(rows):
    found = rows("upn512", *SMALL, "--sweep=algo=ring,tree", "--sweep=switch.ecn=[1KB,2KB],false")
    assert [(row["algorithms"], row["sweep"]["switch.ecn"]) for row in found] == [
        ([algo], ecn) for algo in ("ring", "tree") for ecn in ("[1KB,2KB]", "false")
    ]
    job = "--workload=moe", "--param=hidden=64", "--ranks=2"
    for tokens, row in zip((2, 8), rows("upn512", *job, "--sweep=param.tokens=2,8"), strict=True):
        # Two experts for each token, out and back, in bf16.
        assert row["busbw_GBps"] * row["step_us"] * 1000 == pytest.approx(tokens * 2 * 2 * 64 * 2)


def test_seeds_give_the_spread_and_cores_change_nothing(rows):
    flags = "plain", *SMALL, "--set=links.loss=0.1", "--seed=5", "--seeds=3"
    settings = {"shape.xpus": 4, "links.loss": 0.1}
    times = [fabriclab.run("plain", size="16KiB", set=settings, seed=seed).time_us for seed in (5, 6, 7)]
    (row,) = rows(*flags)
    assert row["time_us"] == pytest.approx(sum(times) / 3)
    assert 0 < row["spread"] == pytest.approx((max(times) - min(times)) / row["time_us"])
    assert rows(*flags, cores=2) == [row]


def test_a_cable_at_a_quarter_of_its_rate_makes_a_long_flow_four_times_slower(rows, tmp_path):
    flows = write(tmp_path, "one.csv", "src,dst,size\n0,1,4MiB\n")
    found = rows("upn512", "plain", "--flows", flows, "--fault=degrade=nic0-*,rate=100Gbps")
    wire_us = 1024 * (4096 + 64) * 8 / 400e3
    for row in found:
        assert row["clean_time_us"] == pytest.approx(wire_us, rel=0.04)
        assert row["slowdown"] == pytest.approx(4, rel=0.04)


def test_a_fault_that_never_fires_gives_a_warning_and_no_slowdown(rows):
    (row,) = rows("upn512", *SMALL, "--fault=down=nic0-*,at=1s")
    assert row["slowdown"] is None and "never fired" in row["warnings"][0]


def test_a_job_that_fails_on_one_fabric_is_a_row(rows, compare):
    flags = "upn512", "nvlink", *SMALL, "--fault=down=nic0-sw0"
    failed, survived = rows(*flags, status=1)
    assert (failed["error"]["type"], failed["time_us"], failed["watts"]) == ("PeerUnreachable", None, WATTS)
    assert failed["clean_time_us"] > 0 and survived["ok"] and survived["slowdown"] > 1
    assert "FAILED upn512: PeerUnreachable" in compare(*flags, status=1)


def test_a_job_on_part_of_a_fabric_is_charged_its_share(rows):
    small, large = rows("upn512", "--size=4KiB", "--sweep=shape.xpus=4,16", "--ranks=4")
    assert (large["share"], large["watts"]) == (0.25, pytest.approx(4 * WATTS))
    assert large["watts_per_GBps"] == pytest.approx(small["watts_per_GBps"])
    filled = rows("upn512", "--size=4", "--sweep=shape.xpus=2,3", "--ranks=all")
    assert [row["ranks"] for row in filled] == [2, 3]


def test_cables_without_optics_have_no_price(rows, compare):
    (row,) = rows("plain", *SMALL)
    assert {row[key] for key in ("watts", "cost", "cost_per_GBps", "joules_per_step")} == {None}
    lines = compare("plain", *SMALL).splitlines()
    assert lines[-3].split() == ["plain", *"-" * 7] and "have no price" in lines[-1]


def test_the_table_fits_whatever_the_names(compare, tmp_path):
    path = write(tmp_path, "long" * 30 + ".yaml", "profile: upn512")
    sweeps = "--sweep=transport.recovery=selective", "--sweep=links.flow_control=credits"
    text = compare(path, *SMALL, *sweeps, "--seeds=2", "--fault=flap=nic0-*,duration=1us")
    assert max(map(len, text.splitlines())) <= 120
    assert all(word in text for word in ("spread", "p99", "slowdown", "a year"))


@pytest.mark.slow
def test_csv_is_alone_on_stdout_and_keeps_text_as_text(tmp_path):
    path = write(tmp_path, '=SUM(1,"2");@x.yaml', "profile: upn512")
    program = write(tmp_path, "chatty.py", "async def main(xpu):\n print('=1')\n await xpu.compute('2us')")
    flags = path, "--ranks=1", "--program", program, "--sweep=param.x=+cmd,\t-1"
    records = list(csv.DictReader(io.StringIO(cli("compare", *flags, "--csv").stdout)))
    assert [(each["topology"], each["param.x"]) for each in records] == [
        ("'=SUM(1,\"2\");'@x", value) for value in ("'+cmd", "'-1")
    ]
    assert (float(records[0]["time_us"]), records[0]["busbw_GBps"]) == (2, "")
    assert float(records[0]["watts"]) == 2 * WATTS


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("upn512 hpn", "add --ranks 8"),
        ("upn512 --sweep=shape.xpus=4,8", "add --ranks 4"),
        ("upn512 rocev2 --algo=switch", "rocev2: --algo"),
        ("upn512 rocev2 --fault=down=nic0-sw0", "nic0-leaf0"),
        ("upn512 --sweep=size=4,x", "'x' is not a size"),
        ("upn512 --sweep=links.los=0,1", "did you mean 'loss'"),
        ("upn512 --sweep=size", "KEY=a,b,c"),
        ("upn512 --sweep=size=4,,8", "KEY=a,b,c"),
        ("upn512 --sweep=size=4,4", "listed twice"),
        ("upn512 --sweep=size=4 --sweep=SIZE=8", "swept twice"),
        ("upn512 --sweep=size=4,8 --size=4", "leave one out"),
        ("upn512 --sweep=links.loss=0,1 --set=links.loss=0", "leave one out"),
        ("upn512 " + " ".join(f"--sweep=k{n}=1,2" for n in range(40)), "too many"),
        ("upn512 --seeds=0", "--seeds"),
        ("upn512 --csv --json", "leave one out"),
    ],
)
def test_bad_input_in_any_row_is_refused_before_one_runs(compare, monkeypatch, flags, words):
    monkeypatch.setattr(Run, "execute", lambda *_: pytest.fail("a job ran"))
    with pytest.raises(fabriclab.ConfigError, match=words):
        compare(*flags.split())


def test_a_job_file_is_rated_by_the_cables_of_its_own_xpus(compare, tmp_path):
    fabric = write(tmp_path, "uneven.yaml", "overrides: [{match: nic0..3-sw0, set: {rate: 100Gbps}}]")
    jobs = write(tmp_path, "jobs.yaml", "jobs: [{name: a, xpus: [xpu3..4], size: 1KiB}]")
    (row,) = json.loads(compare(fabric, "--job", jobs, "--json"))["rows"]
    assert row["cabled_Gbps_per_xpu"] == (100 + 400) / 2


NO_SOFTWARE = {"host.call_cost": 0, "host.step_cost": 0, "host.offload_cost": 0}


def times_of(compare, *arguments):
    return [row["time_us"] for row in json.loads(compare(*arguments, "--size=1KiB", "--json"))["rows"]]


def test_no_row_has_software_unless_it_is_asked_for(compare):
    bare = fabriclab.run("nvlink", size="1KiB", set=NO_SOFTWARE).time_us
    nvlink, rocev2 = times_of(compare, "nvlink", "rocev2")
    assert nvlink == bare < rocev2
    own = fabriclab.run("nvlink", size="1KiB").time_us
    assert times_of(compare, "nvlink", "rocev2", "--own-software") == [own, rocev2]


@pytest.mark.parametrize("flag", ["--set=host.step_cost=5us", "--set=host={step_cost: 5us}"])
def test_software_that_is_given_costs_every_row_alike(compare, flag):
    flags = "nvlink", "rocev2", "--algo=direct"
    expected = [time + 5 for time in times_of(compare, *flags)]
    assert times_of(compare, *flags, flag) == pytest.approx(expected, abs=0.1)


def test_files_keep_their_software_only_where_all_agree(compare, tmp_path):
    a, b = (write(tmp_path, f"{name}.yaml", "host: {call_cost: 9us}") for name in "ab")
    bare = fabriclab.run("plain", size="1KiB").time_us
    assert times_of(compare, a, b) == pytest.approx([bare + 9] * 2)
    assert times_of(compare, a, "plain") == [bare] * 2


def test_the_run_without_faults_has_no_software_either(compare):
    flags = "nvlink", "--size=1KiB", "--json"
    (swapped,) = json.loads(compare(*flags, "--fault={miswire: [nic0-sw0, nic1-sw1]}"))["rows"]
    assert swapped["clean_time_us"] == json.loads(compare(*flags))["rows"][0]["time_us"]
