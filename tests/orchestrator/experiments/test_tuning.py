"""`compare` over what owners tune, and the experiments on a fabric with two networks."""

import csv
import io

import pytest

import fabriclab
from fabriclab.api.inputs import assignments
from fabriclab.core.units import US
from fabriclab.orchestrator.experiments.compare.software import levelled
from fabriclab.orchestrator.topology.loading.load import changed_topology, load_topology
from fabriclab.orchestrator.topology.planning.bursts import burst_in_force
from tests.orchestrator.experiments.logs import printed
from tests.support import servers, write
from tests.traffic import FRAME, PLAIN

INCAST = {"workload": "incast", "size": "128KiB", "ranks": 6}
COUNTERS = {"pauses": "pauses", "marks": "marked", "drops": "congestion_drops", "trims": "trimmed"}
NVLINK_SERVERS = servers(xpus=4, per_server=2, inner="nvlink")


def compare(topologies, **options):
    return fabriclab.compare(topologies, cores=1, **options)


def test_the_columns_of_congestion_are_the_runs_counters_in_every_output(tmp_path):
    settings = {"switch.shared_buffer": 40 * FRAME, "switch.ecn": [0, "64KiB"]}
    sweep = {"links.flow_control": ["none", "pfc"], "switch.trim": [False, True]}
    result = compare(PLAIN, sweep=sweep, set=settings, out=tmp_path / "out", **INCAST)
    in_csv = csv.DictReader(io.StringIO(result.to_csv()))
    for row, as_json, as_csv in zip(result.rows, result.to_json()["rows"], in_csv, strict=True):
        counters = fabriclab.run(PLAIN, set=settings | row.sweep, workers=0, **INCAST).counters
        for column, counter in COUNTERS.items():
            assert getattr(row, column) == as_json[column] == float(as_csv[column]) == counters[counter]
    dropping, trimming, pausing, _ = result.rows
    assert dropping.drops and dropping.marks and trimming.trims and pausing.pauses
    assert dropping.peak_queue_bytes == pytest.approx(20 * FRAME, abs=FRAME)
    assert "pauses  marks  drops  trims  queue KiB" in str(result)
    fabriclab.report(tmp_path / "out", out=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(words in page for words in ("PFC pauses", "marked with ECN", "dropped at", "deepest queue"))


def test_counts_are_the_mean_of_the_seeds_and_the_queue_is_the_deepest_of_any():
    options = INCAST | {"set": {"links.loss": 0.05, "switch.ecn": [0, "1MiB"]}}
    each = [compare(PLAIN, seed=seed, **options).rows[0] for seed in (0, 1)]
    (both,) = compare(PLAIN, seeds=2, **options).rows
    assert both.marks == (each[0].marks + each[1].marks) / 2 != each[0].marks
    assert both.peak_queue_bytes == max(row.peak_queue_bytes for row in each)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sweep", "settings"),
    [
        ("links.mtu=1024,4096", {"transport.give_up": "300us"}),
        ("switch.shared_buffer=16KiB,1MiB", {}),
        ("switch.alpha=1/64,8", {"switch.shared_buffer": "256KiB"}),
        ("transport.hpcc.eta=0.1,0.95", {"transport.congestion": "hpcc"}),
        ("transport.connections=1,4", {"transport.paths": "ecmp"}),
        ("transport.paths=ecmp,adaptive", {}),
        ("scale_up.links.mtu=1024,4096", {"scale_up.transport.give_up": "300us"}),
        ("scale_up.profile=plain,ualink", {}),
    ],
)
def test_a_swept_key_reaches_the_run(sweep, settings):
    job = {"collective": "alltoall", "algo": "direct", "size": "480KiB"}
    first, second = compare(servers(spines=2), sweep=sweep, set=settings, **job).rows
    assert second.ok and first.digests != second.digests


def time_of(topology, **options):
    return compare([topology, "plain"], size="1KiB", ranks=2, algo="direct", **options).rows[0].time_us


def test_the_scale_up_networks_software_is_left_out_too():
    free = {f"scale_up.host.{key}_cost": 0 for key in ("call", "step", "offload")}
    job = {"size": "1KiB", "ranks": 2, "algo": "direct", "workers": 0}
    bare = fabriclab.run(NVLINK_SERVERS, set=free, **job).time_us
    assert time_of(NVLINK_SERVERS) == bare < time_of(NVLINK_SERVERS, own_software=True)


def test_software_that_the_command_gives_costs_both_networks_alike():
    bare = time_of(NVLINK_SERVERS)
    assert time_of(NVLINK_SERVERS, set={"host.call_cost": "7us"}) == pytest.approx(bare + 7, abs=0.01)
    apart = {"host.call_cost": "7us", "scale_up.host.call_cost": "2us"}
    (row,) = compare(NVLINK_SERVERS, size="1KiB", ranks=2, algo="direct", set=apart).rows
    alone = {"scale_up.host.call_cost": "2us"}
    assert (
        row.time_us == fabriclab.run(NVLINK_SERVERS, size="1KiB", ranks=2, algo="direct", set=alone).time_us
    )


def test_a_levelled_topology_stays_so_when_it_is_loaded_again():
    topology = levelled(
        load_topology(NVLINK_SERVERS, assignments("--set", ["host.call_cost=7us"])), keeps_own=False
    )
    host = changed_topology(topology).keys.scale_up.host
    assert (host.call_cost, host.step_cost, host.offload_cost) == (7 * US, 0, 0)


def test_a_benchmark_against_a_log_has_bursts_on_both_networks(tmp_path):
    log = write(tmp_path, "log", printed("allreduce", 2, [2**20]))
    times = [
        fabriclab.bench("allreduce", NVLINK_SERVERS, against=log, set=settings, workers=0).rows[0].time_us
        for settings in ({}, {"scale_up.transport.burst": "auto"}, {"transport.burst": 1})
    ]
    assert times[0] == times[1] != times[2]


@pytest.mark.parametrize("name", ["put", "get", "allreduce"])
def test_a_benchmark_uses_the_network_that_joins_its_ranks(name):
    def rows(ranks, settings):
        options = {"ranks": ranks, "maxbytes": 16, "iters": 2, "set": settings, "workers": 0}
        return fabriclab.bench(name, servers(4, 2), **options).rows

    far = {"links.delay": "5us"}
    assert rows(2, far) == rows(2, {})
    assert rows(4, far) != rows(4, {})


@pytest.mark.slow
def test_calibration_fits_the_scale_up_network_as_it_would_that_fabric_alone(tmp_path):
    log = write(tmp_path, "log", printed("broadcast", 2, [2**power for power in range(17, 23)]))
    alone = fabriclab.calibrate(log, {"shape": {"xpus": 2}}, out=tmp_path / "alone.yaml")
    inside = fabriclab.calibrate(log, servers(4, 2, planes=1), out=tmp_path / "inside.yaml")
    assert inside.figures == {f"scale_up.{key}": figure for key, figure in alone.figures.items()}
    assert inside.mean_error == pytest.approx(alone.mean_error)
    assert burst_in_force(load_topology(tmp_path / "inside.yaml")) == 1


def test_calibration_refuses_a_log_that_spans_both_networks(tmp_path):
    log = write(tmp_path, "log", printed("allreduce", 4))
    with pytest.raises(fabriclab.ConfigError, match="its 4 ranks span both networks"):
        fabriclab.calibrate(log, servers(4, 2), out=tmp_path / "fitted.yaml")
