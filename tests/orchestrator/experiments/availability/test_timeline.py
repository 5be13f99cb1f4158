"""Where a job's time goes, against closed forms and against short traces that are worked out by hand."""

import math
import random
from collections import Counter

import pytest

import fabriclab
from fabriclab.core.units import DAY, HOUR
from fabriclab.orchestrator.experiments.availability.rates import Repair
from tests.support import write

SMALL = {"set": {"shape.xpus": 4}, "size": 1024}
SERVERS = {"set": {"shape.xpus": 6, "shape.xpus_per_host": 2}, "size": "16MiB"}
POLICY = {"checkpoint_every": "5h", "checkpoint_cost": "1h", "restart": "2h"}


def replay(folder, faults, topology="plain", job=SMALL, days=2, **options):
    """Each fault is a part, and the hours at which it starts and ends."""
    rows = [f"{part},{start}h,start\n{part},{end}h,end\n" for part, start, end in faults]
    trace = write(folder, "trace.csv", "server,day,event\n" + "".join(rows))
    result = fabriclab.availability(topology, failures=trace, days=days, **POLICY | job | options)
    row = result.rows[0]
    assert sum(result.lost.values()) == pytest.approx((1 - result.goodput) * days * 24)
    assert sum(row.lost_by_failure.values()) + row.lost.checkpoints == pytest.approx(sum(row.lost.values()))
    return row


def hours(row):
    return {cause: round(lost, 6) for cause, lost in row.lost.items() if lost}


def effects(row):
    return [each.effect for each in row.incidents]


def only(**kinds):
    return {"others": "never", **kinds}


def test_a_stop_costs_the_unsaved_work_the_wait_and_the_restart(tmp_path):
    row = replay(tmp_path, [(1, 9, 13)])
    # One checkpoint comes before the stop, and five in the 33 hours after the restart.
    assert hours(row) == {"checkpoints": 6, "lost_work": 3, "restarts": 2, "waiting": 4}
    assert (row.stops, row.incidents[0].lost_hours) == (1, 9)


def test_a_checkpoint_that_is_cut_short_saves_nothing(tmp_path):
    assert replay(tmp_path, [(1, 5.5, 5.5)]).lost.lost_work == 5
    assert replay(tmp_path, [(1, 6, 6)]).lost.lost_work == 0


def test_a_failure_during_a_restart_starts_it_again(tmp_path):
    row = replay(tmp_path, [(1, 6, 6), (2, 7.5, 7.5)])
    assert (row.lost.restarts, row.stops, row.stops_while_down) == (3.5, 2, 1)
    assert effects(row) == ["stopped", "stopped again"]


@pytest.mark.parametrize(("spares", "waiting"), [(0, 18), (1, 6), (2, 0)])
def test_with_no_spare_left_the_job_waits_for_a_repair(tmp_path, spares, waiting):
    row = replay(tmp_path, [(0, 6, 18), (1, 12, 24)], ranks=2, spares=spares)
    assert (row.lost.waiting, row.by_seed[0].most_spares_used) == (waiting, spares)


def test_a_broken_spare_stops_nothing_and_replaces_nobody(tmp_path):
    row = replay(tmp_path, [(3, 1, 10), (0, 6, 40)], spares=1)
    assert (effects(row), row.lost.waiting) == (["none", "stopped"], 4)


def test_a_server_is_swapped_whole_and_a_single_spare_is_slower(tmp_path):
    job = {"set": SERVERS["set"], "params": {"model": "tiny"}}
    faults = [("xpu1", 6, 19)]
    whole = replay(tmp_path, faults, "dgx-h100", job, spare_servers=1)
    assert (whole.by_seed[0].most_spares_used, whole.by_seed[0].moves) == (2, 0)
    single = replay(tmp_path, faults, "dgx-h100", job, spares=1)
    assert single.lost.slowdown > 10 * whole.lost.slowdown
    # It runs on the spare from hour 8, and moves back after the checkpoint that ends at hour 20.
    assert (single.by_seed[0].moves, single.stops, single.lost.restarts) == (1, 1, 4)
    assert 0 < single.lost.slowdown < 10


# Two servers train, and the third is spare.
WITH_A_SPARE_SERVER = {**SERVERS, "spare_servers": 1, "restart": "30min"}


def test_a_server_that_slows_the_job_is_left_after_a_checkpoint(tmp_path):
    def with_a_dead_nic(**options):
        return replay(tmp_path, [("nic1", 1, 100)], "dgx-h100", WITH_A_SPARE_SERVER, **options)

    kept = with_a_dead_nic(cordon=False)
    left = with_a_dead_nic()
    assert (kept.moves, kept.lost.restarts) == (0, 0)
    assert (left.moves, left.stops, hours(left)["restarts"], left.lost.lost_work) == (1, 0, 0.5, 0)
    # One is slow for the 4 hours of training until the first checkpoint, and the other for all 39.
    assert left.lost.slowdown == pytest.approx(kept.lost.slowdown * 4 / 39, rel=0.01)
    assert left.goodput > kept.goodput + 0.05


def test_a_slow_job_stays_until_a_move_would_have_paid(tmp_path):
    job = {**WITH_A_SPARE_SERVER, "restart": "10h"}
    assert replay(tmp_path, [("nic1", 1, 13)], "dgx-h100", job).moves == 0
    assert replay(tmp_path, [("nic1", 1, 999)], "dgx-h100", job, days=10).moves == 1


def test_a_dead_server_takes_the_spare_from_a_slow_one(tmp_path):
    row = replay(tmp_path, [("nic1", 1, 100), ("host1", 20, 100)], "dgx-h100", WITH_A_SPARE_SERVER)
    assert (row.moves, row.stops, row.lost.waiting) == (1, 1, 0)


def test_a_server_that_was_left_is_not_blamed_for_a_later_slowdown(tmp_path):
    # The second NIC dies during the restart, so it is never seen to slow a running job.
    row = replay(tmp_path, [("nic1", 1, 100), ("nic3", 6.25, 100)], "dgx-h100", WITH_A_SPARE_SERVER)
    left, still_in_use = (each.lost_hours for each in row.incidents)
    assert left < 4.5 < still_in_use


def test_a_slow_server_is_not_left_for_a_spare_that_is_as_slow(tmp_path):
    assert replay(tmp_path, [("nic5", 0, 100), ("nic1", 1, 100)], "dgx-h100", WITH_A_SPARE_SERVER).moves == 0


@pytest.mark.slow
def test_the_default_job_is_not_slowed_by_the_librarys_choice_of_rings():
    def row(**keys):
        return fabriclab.availability("dgx-h100", set=keys, failures=only(), seeds=1).rows[0]

    small = row()
    assert small.tokens_per_s == pytest.approx(small.goodput * 2 * 8192 / small.step_us * 1e6)
    assert row(**{"shape.xpus": 512}).step_us == pytest.approx(small.step_us, rel=0.03)
    assert row(**{"shape.xpus": 512, "nccl.algorithm": "auto"}).step_us > 1.2 * small.step_us


def test_a_second_tor_turns_a_stop_into_the_slowdown_that_a_run_has(tmp_path):
    def on(tors):
        return {"set": SERVERS["set"] | {"shape.tors": tors, "shape.planes": 1}, "size": "16MiB"}

    faults = [("tor0", 6, 18)]
    dual = replay(tmp_path, faults, "hpn", on(2))
    healthy = fabriclab.run("hpn", fidelity="flow", **on(2)).time_us
    degraded = fabriclab.run("hpn", fidelity="flow", fault="kill=tor0", **on(2)).time_us
    assert effects(dual) == ["slowed"]
    assert dual.lost.slowdown == pytest.approx(10 * (1 - healthy / degraded), rel=0.02)
    one_rail = on(1)
    one_rail["set"]["shape.xpus_per_host"] = 1
    assert effects(replay(tmp_path, faults, "hpn", one_rail)) == ["stopped"]


def test_a_cut_stalls_the_job_until_its_calls_time_out(tmp_path):
    flap = [("sw0-nic1", 2, 2.5)]
    stalled = replay(tmp_path, flap, timeout="30min")
    assert (effects(stalled), hours(stalled)) == (["stalled"], {"checkpoints": 7.5, "stalls": 0.5})
    assert effects(replay(tmp_path, flap, timeout="29min")) == ["stopped"]
    assert effects(replay(tmp_path, [("xpu1", 2, 2.5)], timeout="30min")) == ["stopped"]


def test_flaps_stall_the_job_for_as_long_as_they_last():
    result = fabriclab.availability(
        "plain", failures=only(flap={"mtbf": "1d", "repair": "9s"}), seeds=1, **SMALL
    )
    row = result.rows[0]
    assert row.failures == pytest.approx(4 * 30, rel=0.3)
    assert (row.stops, row.lost.stalls) == (0, pytest.approx(row.failures * 9 / 3600, rel=0.02))


def test_software_needs_only_a_restart():
    row = fabriclab.availability("plain", failures=only(software={"mtbf": "1d"}), **SMALL).rows[0]
    # Four xPUs are half of a server.
    assert row.stops == row.failures == pytest.approx(15, rel=0.25)
    assert row.lost.waiting == 0


def daly_goodput(mtbf, interval, cost, restart):
    """Exact for exponential failures, which may also come during a checkpoint or a restart."""
    return interval / (mtbf * math.exp(restart / mtbf) * math.expm1((interval + cost) / mtbf))


@pytest.mark.parametrize(
    ("interval", "days"),
    [(2, 600), *(pytest.param(each, 5000, marks=pytest.mark.soak) for each in (0.5, 2, 8))],
)
def test_goodput_is_within_2_percent_of_the_closed_form(interval, days):
    result = fabriclab.availability(
        "plain",
        failures=only(xpu={"mtbf": "40h", "repair": 0}),
        days=days,
        seeds=2,
        checkpoint_every=f"{interval}h",
        checkpoint_cost="15min",
        restart="1h",
        **SMALL,
    )
    assert result.goodput == pytest.approx(daly_goodput(10, interval, 0.25, 1), rel=0.02)
    assert result.stops == pytest.approx(days * 24 / 10, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("spares", [0, 1])
def test_the_wait_is_the_time_for_which_too_few_xpus_work(spares):
    rates = only(xpu={"mtbf": "90h", "repair": {"median": "8h", "mean": "10h"}})
    result = fabriclab.availability("plain", failures=rates, days=3000, seeds=2, spares=spares, **SMALL)
    enough = sum(math.comb(4, down) * 0.1**down * 0.9 ** (4 - down) for down in range(spares + 1))
    assert 1 - result.lost.waiting / (3000 * 24) == pytest.approx(enough, rel=0.02)


@pytest.mark.slow
def test_the_best_interval_is_young_and_dalys():
    intervals = [15, 30, 45, 60, 80, 120, 240]
    rows = fabriclab.availability(
        "plain",
        failures=only(xpu={"mtbf": "40h", "repair": 0}),
        days=1000,
        seeds=1,
        checkpoint_cost="3min",
        sweep={"checkpoint_every": [f"{each}min" for each in intervals]},
        **SMALL,
    ).rows
    best = max(rows, key=lambda row: row.goodput)
    assert best.checkpoint_every_s / 60 == math.sqrt(2 * 3 * 600)
    assert best.best_checkpoint_every_s / 60 == pytest.approx(60 - 2, rel=0.04)


def test_repairs_have_their_median_and_their_mean():
    repair = Repair(median="1d", mean="3d")
    times = [repair.at((index + 0.5) / 5001) for index in range(5001)]
    assert (times[2500], sum(times) / 5001) == (DAY, pytest.approx(72 * HOUR, rel=0.02))


def test_a_seed_gives_the_same_failures_to_the_parts_that_fabrics_share():
    def failures(xpus=4, **options):
        rates = only(xpu={"mtbf": "20d"})
        result = fabriclab.availability(
            "plain", set={"shape.xpus": xpus}, size=1024, failures=rates, **options
        )
        return result.rows[0], {(each.day, each.part, each.repair_hours) for each in result.rows[0].incidents}

    row, month = failures(seed=5, seeds=1)
    assert month < failures(xpus=6, seed=5, seeds=1)[1]
    assert month < failures(days=60, seed=5, seeds=1)[1]
    other_row, other_month = failures(seed=4, seeds=2)
    assert month.isdisjoint(other_month)
    assert other_row.by_seed[1] == row.by_seed[0]


def test_a_cable_fails_as_often_as_its_optics_do():
    rows = fabriclab.availability(
        "rocev2",
        set={"shape.xpus": 4},
        size=1024,
        failures=only(cable={"repair": 0}),
        days=36_500,
        seeds=40,
        sweep={"links.optics": ["fro", "lpo"]},
    ).rows
    cables = sum(each.count for each in fabriclab.check("rocev2", set={"shape.xpus": 4}).parts.cables)
    expected = [pytest.approx(cables * 100 * per_year, rel=0.3) for per_year in (0.008, 0.0027)]
    assert [row.failures for row in rows] == expected


def stops_counted_from(rows):
    """The distinct days on which a fault starts on a server that has none open."""
    still_open = Counter()
    times = set()
    for day, server, event in rows:
        if event == "start" and not still_open[server]:
            times.add(day)
        still_open[server] += 1 if event == "start" else -1
    return len(times)


@pytest.mark.parametrize("seed", range(3))
def test_a_replay_has_the_stops_that_can_be_counted_from_the_trace(tmp_path, seed):
    draw = random.Random(seed)
    rows = []
    for _ in range(40):
        server = draw.randrange(4)
        start = draw.randrange(60)
        rows += [(start, server, "start"), (start + draw.choice([0, 0.5, 1.5, 9.5]), server, "end")]
    rows.sort(key=lambda row: (row[0], row[2] == "end"))
    text = "".join(f"{server},{day},{event}\n" for day, server, event in rows)
    result = fabriclab.availability(
        "plain", failures=write(tmp_path, "t.csv", "server,day,event\n" + text), **SMALL
    )
    assert result.stops == stops_counted_from(rows) < result.rows[0].failures == 40


def test_with_enough_spares_a_server_that_the_job_has_left_cannot_stop_it(tmp_path):
    # The job is still away from server 0 at hour 10, and goes back to it when it restarts at hour 20.
    faults = [(0, 1, 5), (0, 10, 15), (1, 20, 25), (0, 30, 35)]
    assert effects(replay(tmp_path, faults, spares=2)) == ["stopped", "none", "stopped", "stopped"]


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_16384_gpus_stop_about_as_often_as_those_of_llama_3():
    result = fabriclab.availability("dgx-h100", set={"shape.xpus": 16_384}, days=54, seeds=1)
    assert 419 / 2 < result.stops < 419 * 2
