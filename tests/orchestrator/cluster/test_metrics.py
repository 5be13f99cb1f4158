import json
import re
import socket
import subprocess
import urllib.parse
import urllib.request

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

import fabriclab
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.orchestrator.results.metrics import MOST_NAMES, Exposition
from fabriclab.orchestrator.results.observation import Observation
from fabriclab.orchestrator.run.observe import plan_of
from fabriclab.orchestrator.topology.loading.load import load_topology
from fabriclab.orchestrator.topology.planning.plan import Blueprint
from tests.orchestrator.cluster.driving import eventually
from tests.support import ROOT, cli, write

MONITORING = ROOT / "docker/monitoring"
ALERTS = (MONITORING / "alerts.yml").read_text()
PANELS = json.loads((MONITORING / "grafana/dashboards/fabriclab.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=20) as answer:
        return answer.read().decode()


def url_of(cluster):
    return json.loads((cluster.folder / "cluster.json").read_text())["metrics"]


def scrape(cluster):
    samples = [
        each for family in text_string_to_metric_families(fetch(url_of(cluster))) for each in family.samples
    ]

    def total(name, **labels):
        found = [
            each.value
            for each in samples
            if each.name == f"fabriclab_{name}" and labels.items() <= each.labels.items()
        ]
        assert found, (name, labels)
        return sum(found)

    return total


@pytest.mark.slow
def test_the_counters_run_on_over_jobs_and_equal_their_results(bring_up):
    cluster = bring_up("--workers=0", "--metrics=0", '--set=devices=[{match: nic1, firmware: "2.1"}]')
    before = scrape(cluster)
    assert before("link_sent_bytes_total") == 0
    # A rate cannot see a series' first value, so each must be there before its first job.
    assert all(before("collective_latency_seconds_bucket", collective=name) == 0 for name in COLLECTIVES)
    results = [
        cluster.json("submit", "--size=64KiB", "--iters=3", "--set=links.loss=3%", f"--seed={n}")
        for n in (1, 2)
    ]
    total = scrape(cluster)
    for metric, counter in (
        ("link_sent_bytes", "wire_bytes"),
        ("link_lost_frames", "lost"),
        ("retransmitted_frames", "retransmitted"),
        ("offload_reductions", "switch_reductions"),
    ):
        assert (
            total(f"{metric}_total", topology="plain")
            == sum(each["counters"][counter] for each in results)
            > 0
        )
    assert total("collective_latency_seconds_count", collective="allreduce") == 2 * 3 * 3
    assert total("jobs_total", state="done") == 2 and total("device_up", device="nic1", firmware="2.1") == 1
    cluster.do("fault", "degrade=nic0-sw1,rate=100Gbps")
    cluster.do("submit", "--size=8KiB")
    assert scrape(cluster)("link_speed_bytes_per_second", link="nic0-sw1", sender="nic0") == 100e9 / 8
    cluster.do("fault", "kill=sw0")
    total = scrape(cluster)
    assert (total("device_up", device="sw0"), total("link_up", link="nic0-sw0"), total("link_up")) == (
        0,
        0,
        3,
    )
    served = set(re.findall(r"(?m)^fabriclab_\w+", fetch(url_of(cluster))))
    assert set(re.findall(r"fabriclab_\w+", ALERTS + str(QUERIES))) <= served
    manual = (ROOT / "docs/metrics.md").read_text()
    assert all(re.sub("^fabriclab_|_(bucket|count|sum)$", "", name) in manual for name in served)


@pytest.mark.slow
def test_a_running_job_can_be_scraped_diagnosed_and_drawn_with_no_change_to_it(bring_up, tmp_path):
    cluster = bring_up("--workers=2", "--metrics=127.0.0.1:0")
    job = ["--size=32KiB", "--iters=300"]
    assert cluster.call("diagnose").status == 2
    job += ["--fault=degrade=nic1-sw1,loss=5%", "--set=telemetry.flows=xpu1->*"]
    cluster.do("submit", *job, "--detach")
    cluster.wait_for_steps(20)
    assert scrape(cluster)("link_lost_frames_total", link="nic1-sw1") > 0
    assert cluster.json("diagnose")["findings"][0]["where"] == "nic1-sw1"
    assert {path["source"] for path in cluster.json("paths")["paths"]} == {"xpu1"}
    cluster.do("report", "--out", tmp_path / "live.html")
    assert all(text in (tmp_path / "live.html").read_text() for text in ("running", 'class="struck"'))
    digest = eventually(lambda: cluster.json("status")["jobs"][0]["digest"])
    assert digest == cluster.json("submit", *job)["digest"]
    cluster.do("report", "--out", tmp_path / "live.html")
    assert digest in (tmp_path / "live.html").read_text()


def test_a_port_that_is_taken_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli(
            "up", "plain", "--workers=0", f"--cluster={tmp_path}/c", f"--metrics={taken.getsockname()[1]}"
        )
    assert done.returncode == 2 and "--metrics: cannot listen" in done.stderr


def test_a_large_fabrics_links_share_series():
    topology = load_topology({"profile": "plain", "shape": {"kind": "single-tier", "xpus": 600, "planes": 2}})
    families = list(
        Exposition(plan_of(topology, Blueprint(topology, 0).fabric)).gauges(None, {"nic1"}, {}, is_idle=True)
    )
    assert max(len(family.samples) for family in families) <= MOST_NAMES
    (alive,) = (family.samples for family in families if family.name == "fabriclab_device_up")
    assert {each.labels["device"]: each.value for each in alive} == {
        "nic*": 599 / 600,
        "xpu*": 1,
        "sw0": 1,
        "sw1": 1,
    }


LINK = '{link="a-b",sender="a",firmware="",network="scale-up"}'
# For each alert: series that are the same either way, and one with its values when healthy and when not.
CASES = {
    "CollectivesOverTarget": (
        {
            'collective_latency_seconds_bucket{le="0.001"}': "0+9x20",
            'collective_latency_seconds_bucket{le="+Inf"}': "0+9x20",
        },
        'collective_latency_seconds_bucket{le="0.0005"}',
        "0+9x20",
        "0+8x20",
    ),
    "CollectiveTailLong": (
        {
            'collective_latency_seconds_bucket{le="0.0001"}': "0+9x20",
            'collective_latency_seconds_bucket{le="+Inf"}': "0+9x20",
        },
        'collective_latency_seconds_bucket{le="0.000001"}',
        "0+9x20",
        "0+8x20",
    ),
    "RoundTripsSlow": (
        {
            'round_trips_total{class="1",network="scale-up"}': "0+1x20",
            'idle_round_trip_seconds{network="scale-up"}': "1x20",
            'idle_round_trip_seconds{network="scale-out"}': "9x20",
        },
        'round_trip_seconds_total{class="1",network="scale-up"}',
        "0+3x20",
        "0+5x20",
    ),
    "DeviceDead": ({}, "device_up", "1x20", "0x20"),
    "LinkDown": ({}, "link_up", "1x20", "0x20"),
    "LinkFlapping": ({}, "link_outages_total", "1x20", "0+1x20"),
    "LinkLossy": (
        {
            f"link_damaged_frames_total{LINK}": "0x20",
            f"link_sent_bytes_total{LINK}": "0+2000x20",
            'frame_bytes{network="scale-up"}': "1x20",
            'frame_bytes{network="scale-out"}': "9x20",
        },
        f"link_lost_frames_total{LINK}",
        "0+1x20",
        "0+3x20",
    ),
    "OpticDying": ({}, f"link_pre_fec_ber{LINK}", "0.00001x20", "0.0002x20"),
    "LinkSlow": ({"link_planned_bytes_per_second": "4x20"}, "link_speed_bytes_per_second", "4x20", "1x20"),
    "QueueOverflows": (
        {
            f"link_trimmed_frames_total{LINK}": "0x20",
            f"link_sent_bytes_total{LINK}": "0+200x20",
            'frame_bytes{network="scale-up"}': "1x20",
            'frame_bytes{network="scale-out"}': "9x20",
        },
        f"link_dropped_frames_total{LINK}",
        "0+1x20",
        "0+3x20",
    ),
    "PauseStorm": (
        {"virtual_seconds_total": "0+10x20"},
        f"link_held_seconds_total{LINK}",
        "0+4x20",
        "0+6x20",
    ),
    "ManyRetransmits": ({"sent_frames_total": "0+200x20"}, "retransmitted_frames_total", "0+1x20", "0+3x20"),
    "OffloadFails": ({}, 'offload_failures_total{device="xpu0"}', "1x20", "0+1x20"),
    "MixedFirmware": (
        {
            'device_up{device="nic0",firmware="3",network="scale-out"}': "1x20",
            'device_up{device="upnic0",firmware="1",network="scale-up"}': "1x20",
        },
        'device_up{device="upnic1",firmware="2",network="scale-up"}',
        "_x20",
        "1x20",
    ),
    "JobFailed": ({}, 'jobs_total{state="failed"}', "1x20", "0+1x20"),
    "ClockStands": ({}, "silent_workers", "0x20", "1x20"),
}


def promtool(*words, **options):
    done = subprocess.run(["promtool", *map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.tools
def test_each_alert_fires_on_its_failure_and_not_without(tmp_path):
    assert set(CASES) == set(re.findall(r"alert: (\w+)", ALERTS))
    promtool("check", "config", MONITORING / "prometheus.yml")
    tests = [
        {
            "name": f"{alert}, firing: {fires}",
            "interval": "5s",
            "input_series": [
                {"series": f"fabriclab_{name}", "values": each}
                for name, each in (same | {series: values}).items()
            ],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)',
                    "eval_time": "55s",
                    "exp_samples": [{"labels": "{}", "value": fires}],
                }
            ],
        }
        for alert, (same, series, *both) in CASES.items()
        for fires, values in enumerate(both)
    ]
    document = {"rule_files": [str(MONITORING / "alerts.yml")], "evaluation_interval": "5s", "tests": tests}
    promtool("test", "rules", write(tmp_path, "tests.json", json.dumps(document)))


@pytest.mark.tools
@pytest.mark.parametrize("interval", [5, 15])
def test_flapping_takes_three_outages_whenever_the_rule_is_evaluated(tmp_path, interval):
    def case(values, most):
        flapping = 'count(ALERTS{alertname="LinkFlapping"}) or vector(0)'
        return {
            "interval": f"{interval}s",
            "input_series": [{"series": "fabriclab_link_outages_total", "values": values}],
            "promql_expr_test": [
                {
                    "expr": f"max_over_time(({flapping})[8m:1s])",
                    "eval_time": "8m",
                    "exp_samples": [{"labels": "{}", "value": most}],
                }
            ],
        }

    tests = [case("0x20 1 1 2x20", 0), case("0 2x20", 0), case("0x20 1 2 3x20", 1)]
    document = {"rule_files": [str(MONITORING / "alerts.yml")], "evaluation_interval": "1s", "tests": tests}
    promtool("test", "rules", write(tmp_path, "tests.json", json.dumps(document)))


@pytest.mark.tools
@pytest.mark.timeout(300)
def test_prometheus_scrapes_sixteen_xpus_and_alerts_within_a_minute(bring_up, tmp_path):
    cluster = bring_up("--set=shape.xpus=16", "--metrics=127.0.0.1:0")
    cluster.endless_job()
    promtool("check", "metrics", input=fetch(url_of(cluster)))
    config = YAML(typ="safe").load(MONITORING / "prometheus.yml") | {
        "rule_files": [str(MONITORING / "alerts.yml")]
    }
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [
        urllib.parse.urlsplit(url_of(cluster)).netloc
    ]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = (
        f"--config.file={write(tmp_path, 'p.json', json.dumps(config))}",
        f"--storage.tsdb.path={tmp_path}/data",
    )
    command = ["prometheus", *flags, f"--web.listen-address={address}"]
    cluster.started.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))

    def query(expression):
        try:
            return json.loads(fetch(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"))[
                "data"
            ]["result"]
        except OSError:
            return None

    eventually(lambda: all(query(each) for each in QUERIES[2:]))
    assert query("ALERTS") == query(QUERIES[1]) == []
    cluster.do("fault", "degrade=nic3-sw0,loss=5%")
    firing = eventually(lambda: query('ALERTS{alertname="LinkLossy",alertstate="firing"}'), seconds=60)
    assert {each["metric"]["link"] for each in firing} == {"nic3-sw0"} and query(QUERIES[0])


def test_each_direction_of_a_host_link_has_its_counters(tmp_path):
    topology = {"profile": "plain", "shape": {"kind": "single-tier", "xpus": 2}}
    options = {"collective": "broadcast", "algo": "direct", "size": "256KiB", "workers": 0}
    fabriclab.run(topology, faults=["degrade=nic1->xpu1,rate=80Gbps"], out=tmp_path / "run", **options)
    observation = msgspec.json.decode((tmp_path / "run/observed.json").read_bytes(), type=Observation)
    exposition = Exposition(observation.plan)
    families = [
        *exposition.counters(exposition.counted_in(observation)),
        *exposition.gauges(observation, set(), {}, is_idle=False),
    ]
    values = {
        each.name.removeprefix("fabriclab_host_link_"): each.value
        for family in families
        for each in family.samples
        if (each.labels.get("link"), each.labels.get("sender")) == ("xpu1-nic1", "nic1")
    }
    assert values == {
        "sent_bytes_total": pytest.approx(2**18, rel=0.01),
        "busy_seconds_total": pytest.approx(2**18 / 10e9, rel=0.01),
        "stalled_seconds_total": 0,
        "speed_bytes_per_second": 10e9,
    }
