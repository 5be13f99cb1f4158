import itertools
import json
import re
from collections import defaultdict

import pytest

import fabriclab
from tests.support import ROOT, cli, write

TRAP = "<script>alert(1)</script>"
FAULTS = ["flap=nic3-sw0,at=4us,duration=3us", "kill=xpu5,at=20us"]


def reported(folder):
    done = cli("report", folder)
    assert (done.returncode, done.stderr) == (0, "")
    return folder / "report.html"


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failed")
    result = fabriclab.run("plain", size="128KiB", iters=20, faults=FAULTS, check=False, out=folder)
    return result, reported(folder)


@pytest.fixture(scope="module")
def trapped(tmp_path_factory):
    """A topology refuses such a name for a switch, so that one is put into the record."""
    folder = tmp_path_factory.mktemp("trapped")
    program = write(
        folder,
        "<img src=x>.py",
        f"async def main(xpu):\n    await xpu.barrier()\n    raise ValueError({TRAP!r})",
    )
    jobs = [{"name": TRAP, "program": program, "xpus": 2}, {"name": "b", "size": "4KiB", "xpus": 2}]
    topology = write(folder, "<b>.yaml", "profile: plain\nshape: {kind: single-tier, xpus: 4}")
    fabriclab.run(topology, job={"jobs": jobs}, check=False, out=folder / "run")
    path = folder / "run/observed.json"
    path.write_text(path.read_text().replace("sw0", TRAP))
    return reported(folder / "run")


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweeps")
    bench = cli("bench", "allreduce", "plain", "-e1K", "-f8", "-n1", "--out", folder / "bench", "--json")
    cli("compare", "plain", "--size=4KiB", "--sweep=algo=ring,tree", "--cores=1", "--out", folder / "compare")
    return json.loads(bench.stdout), reported(folder / "bench"), reported(folder / "compare")


def test_the_page_has_the_verdict_the_finding_the_faults_and_the_percentiles(failed):
    result = failed[0]
    page = failed[1].read_text()
    for text in (
        "FAILED",
        "PeerUnreachable",
        "dead-device at xpu5",
        "flapping-link at nic3-sw0",
        result.digest,
    ):
        assert text in page
    assert page.count('class="struck"') == 2
    # Both faults on each of four charts, and where the axis puts their times.
    onsets = [int(x) for x in re.findall(r'd="M(\d+) [^"]*"[^>]*class="onset"', page)]
    assert onsets == [round(92 + 878 * at / result.time_us) for at in (4, 20)] * 4
    assert f"<td>{max(result.steps_us):.3f}".rstrip("0") in page


def as_perfetto_rounds(event):
    """A slice's start and end in nanoseconds."""
    start = round(event["ts"] * 1000)
    return start, start + round(event["dur"] * 1000)


def test_the_trace_parses_back_with_a_track_for_each_rank_and_link(failed):
    result, page = failed
    events = json.loads(page.with_name("report.trace.json").read_text())["traceEvents"]
    tracks = {
        (each["pid"], each["tid"]): each["args"]["name"] for each in events if each["name"] == "thread_name"
    }
    slices = defaultdict(list)
    rates = defaultdict(list)
    for each in events:
        if each["ph"] == "X":
            slices[tracks[each["pid"], each["tid"]]].append(as_perfetto_rounds(each))
        elif each["ph"] == "C" and "Gb/s" in each["args"]:
            rates[each["name"]].append((each["ts"], each["args"]["Gb/s"]))
    assert {f"rank {n} on xpu{n}" for n in range(8)} <= set(slices) and len(rates) == 16
    assert all(a[1] <= b[0] for each in slices.values() for a, b in itertools.pairwise(each))
    assert slices["rank 5 on xpu5"][-1][1] == 20_000
    sent = sum(
        rate * (end - start) * 125
        for each in rates.values()
        for (start, rate), (end, _) in itertools.pairwise(each)
    )
    assert sent == pytest.approx(result.counters.wire_bytes, rel=1e-4)
    assert "fault: kill xpu5" in [each["name"] for each in events if each["ph"] == "i"]


def test_the_page_says_when_the_topology_brings_a_controller(failed, tmp_path):
    changes = {"transport.congestion": str(ROOT / "examples/delay_controller.py")}
    fabriclab.run("plain", size=64, ranks=2, algo="ring", set=changes, out=tmp_path)
    told = "a congestion controller of its own"
    assert told in reported(tmp_path).read_text() and told not in failed[1].read_text()


def test_names_stay_text(trapped):
    assert not re.search("<script|<img|<b>\\.", trapped.read_text())
    assert trapped.read_text().count("&lt;script&gt;") > 5


def test_a_benchmark_and_a_comparison_get_plots(sweeps):
    document, bench, comparison = sweeps
    assert bench.read_text().count("<circle") == 2 * len(document["rows"]) == 6
    assert all(f"algo={each}" in comparison.read_text() for each in ("ring", "tree"))


def test_only_an_earlier_report_is_overwritten(failed, tmp_path):
    folder = failed[1].parent
    mine = write(tmp_path, "mine.html", "mine")
    assert reported(folder).exists()
    assert cli("report", folder, "--out", mine).returncode == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("topology", "job"),
    [
        ("plain", {"ranks": 1, "collective": "barrier"}),
        ("torus", {"workload": "permutation", "size": "8KiB"}),
        ("hpn", {"size": "8KiB", "ranks": 9}),
        ("plain", {"size": "64", "iters": 210, "ranks": 2}),
    ],
)
def test_every_cable_is_drawn_on_any_shape(tmp_path, topology, job):
    fabriclab.run(topology, **job, out=tmp_path)
    page = reported(tmp_path).read_text()
    cables = json.loads((tmp_path / "observed.json").read_text())["plan"]["cables"]
    assert all(f"{cable['name']}: " in page for cable in cables)
    assert ("up to" in page) == (job.get("iters") == 210)


@pytest.mark.tools
@pytest.mark.timeout(400)
def test_chromium_opens_each_page_with_no_error_and_no_request(failed, trapped, sweeps, tmp_path):
    from playwright.sync_api import sync_playwright

    fabriclab.run("upn512-512", size="16KiB", iters=3, faults=FAULTS[:1], out=tmp_path)
    assert reported(tmp_path).stat().st_size < 3e6
    with sync_playwright() as driver, driver.chromium.launch(executable_path="/usr/bin/chromium") as browser:
        for path in (failed[1], trapped, *sweeps[1:], tmp_path / "report.html"):
            page = browser.new_page()
            troubles = []
            requests = []
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda each, troubles=troubles: troubles.append(each))
            page.on("request", lambda request, requests=requests: requests.append(request.url))
            page.goto(path.as_uri())
            assert (troubles, requests) == ([], [path.as_uri()])
            assert page.locator("script, img").count() == 0 and page.locator("svg").count() >= 2
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            assert (TRAP in page.inner_text("body")) == (path == trapped)
