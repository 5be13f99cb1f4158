"""Files of rates and traces as people save them, the flags, and what is written."""

import re
from xml.etree import ElementTree

import pytest

import fabriclab
from fabriclab.core.units import DAY, HOUR, YEAR
from fabriclab.orchestrator.experiments.availability.fault_trace import read_fault_trace
from fabriclab.orchestrator.experiments.availability.rates import default_rates, read_rates
from tests.support import write

SMALL = {"set": {"shape.xpus": 4}, "size": 1024}
TRACE = """server,day,event,class,what
0,1.5,start,GPU,Lost
0,2.125,start,Fan,Slow
0,2.25,end,Fan,Slow
3,3,start,NIC,Lost
0,4,end,GPU,Lost
"""


def faults_in(folder, text):
    faults = read_fault_trace(write(folder, "trace.csv", text)).faults
    return [(each.where, each.start / DAY, each.end and each.end / DAY, each.note) for each in faults]


def with_rows_reversed(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *reversed(rows)])


@pytest.mark.parametrize(
    "saved",
    [
        TRACE,
        "\ufeff" + TRACE.replace("\n", "\r\n"),
        TRACE.replace(",", ";").replace(".", ","),
        TRACE.replace(",", "\t").replace("start", "START").replace("server", "Node"),
        "Faults of May\n\n" + TRACE.replace("\n3,", "\n,,,,\n# A remark\n3.0,"),
        TRACE.replace("1.5", "36h"),
        with_rows_reversed(TRACE),
    ],
)
def test_a_trace_with_overlapping_faults_and_one_that_never_ends(tmp_path, saved):
    expected = [("0", 1.5, 4, "GPU: Lost"), ("0", 2.125, 2.25, "Fan: Slow"), ("3", 3, None, "NIC: Lost")]
    assert faults_in(tmp_path, saved) == expected


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("f.csv", "", "f.csv:1: no header"),
        ("f.csv", "0,1,start\n", "f.csv:1: no header comes before"),
        ("f.csv", "server,day,event\n", "no faults follow"),
        ("f.csv", "server,event\n0,start\n", "f.csv:1: day: the column is missing"),
        ("f.csv", TRACE + "1,5,end\n", "f.csv:7: event: a fault of '1' ends, but none has started"),
        ("f.csv", TRACE + "1,5,began\n", "f.csv:7: event: expected start or end"),
        ("f.csv", TRACE + "1,2024-05-01,start\n", "f.csv:7: day: expected the days since"),
        ("f.csv", TRACE + '1,"1,234",start\n', "f.csv:7: day: expected the days since"),
        ("f.csv", TRACE + "sw1,5,start\n", "f.csv:7: 'sw1' is neither .* did you mean 'sw0'"),
        ("f.csv", "server,day,event\n9,1,start\n", "beyond the 4 servers"),
        ("f.csv", "server,day,event\n0,45413.5,start\n", "count its days from the start"),
        ("f.yaml", "", "f.yaml:1: the file is empty; start from 'xpu"),
        ("f.yaml", "version: 2\n", "f.yaml:1: version: this fabriclab reads version 1"),
        ("f.yaml", "gpu: {mtbf: 1y}\n", "f.yaml:1: gpu: unknown key; did you mean 'xpu'"),
        ("f.yaml", "xpu:\n  mtbf: 5\n", "f.yaml:2: xpu.mtbf: 5 has no unit; .* 5h"),
        ("f.yaml", "xpu: {mtbf: 0}\n", "xpu.mtbf: a part would fail all the time"),
        ("f.yaml", "nic: {mtbf: optics}\n", "nic.mtbf: only a cable's"),
        ("f.yaml", "xpu: {repair: {median: 2d, mean: 1d}}\n", "xpu.repair: the mean is below the median"),
        ("f.yaml", "xpu: {mtbf: 1s, repair: 0}\n", "days: about 10,368,0.* failures"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(tmp_path, name, text, complaint):
    with pytest.raises(fabriclab.ConfigError, match=complaint):
        fabriclab.availability("plain", failures=write(tmp_path, name, text), **SMALL)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"days": 0}, "days: expected a number"),
        ({"checkpoint_every": "0s"}, "checkpoint_every: the job would do nothing"),
        ({"restart": 10}, "restart: 10 has no unit; .* 10min"),
        ({"algo": "mine.py"}, "algo: availability times the job at flow"),
        ({"spares": 4}, "do not fit"),
        ({"spares": 1, "sweep": "spares=0,1"}, "sweep spares: is also given"),
        ({"drill": "x.yaml"}, "drill: names the file for export"),
        ({"export": 1, "days": 0.01}, "export: nothing fails"),
        ({"export": 1, "sweep": "spares=0,1"}, "export: each row has its own"),
        ({"plot": __file__}, "never overwritten"),
        ({"plot": "goodput.png"}, "end its name with .html"),
    ],
)
def test_a_bad_option_is_refused(options, complaint):
    with pytest.raises(fabriclab.ConfigError, match=complaint):
        fabriclab.availability("plain", **SMALL, **options)


def test_what_a_file_of_rates_leaves_out_keeps_its_default_or_never_fails(tmp_path):
    text = "xpu: {mtbf: 2y}\nnic: {repair: 4h}\n"
    usual = default_rates()
    rates = read_rates(write(tmp_path, "a.yaml", text))
    assert (rates["xpu"].mtbf, rates["xpu"].repair) == (2 * YEAR, usual["xpu"].repair)
    assert (rates["nic"].mtbf, rates["nic"].repair.at(0.9)) == (usual["nic"].mtbf, 4 * HOUR)
    assert rates["server"] == usual["server"]
    assert read_rates(write(tmp_path, "b.yaml", text + "others: never\n"))["server"].mtbf == "never"


def test_a_trace_says_what_it_leaves_out_and_may_have_host_names(tmp_path):
    def replayed(text, **options):
        return fabriclab.availability("plain", failures=write(tmp_path, "t.csv", text), **SMALL, **options)

    wider = replayed(TRACE + "7,1,start\n", days=30)
    assert "4 of the trace's 8 servers, which leaves out 1 fault" in " ".join(wider.notes)
    assert "nothing fails in the rest" in " ".join(wider.notes)
    named = replayed(TRACE.replace("\n0,", "\ngpu-b,").replace("\n3,", "\ngpu-a,"))
    assert (named.days, [each["part"] for each in named.records("incidents")]) == (
        5,
        ["xpu1", "xpu1", "xpu0"],
    )


@pytest.mark.slow
def test_the_default_job_and_the_source_of_the_rates_are_said():
    result = fabriclab.availability("dgx-h100", spares=3, days=1, seeds=1)
    row = result.rows[0]
    assert (row.job, row.ranks, row.spares) == ("llm (llama3-8b, tp 8, dp 1)", 8, 3)
    text = " ".join(str(result).split())
    assert "trains Llama 3 8B, data-parallel over the servers that are not spare" in text
    assert "partly from Llama 3's training run" in text
    assert "5 xPUs besides" in text


def test_the_plot_has_each_seed_and_keeps_a_name_as_text(tmp_path):
    topology = write(tmp_path, "<b>.yaml", "profile: plain\nshape: {kind: single-tier, xpus: 4}\n")
    rates = {"xpu": {"mtbf": "20d"}}
    result = fabriclab.availability(topology, size=1024, failures=rates, seeds=3, plot=tmp_path / "p.html")
    page = (tmp_path / "p.html").read_text()
    goodput, *_, over_time = map(ElementTree.fromstring, re.findall(r"<svg.*?</svg>", page))
    tips = [f"seed {each.seed}: {each.goodput:.1%}" for each in result.rows[0].by_seed]
    assert [each.text for each in goodput.iterfind("circle/title")] == tips
    assert [each.text for each in over_time.iterfind("path/title")] == [f"<b>, seed {n}" for n in range(3)]
    assert "<b>" not in page


@pytest.mark.parametrize(
    ("number", "expected"),
    [(1, "kill: xpu0.*error: PeerUnreachable"), (2, "xpu3,xpu1..2.*standing.*down: nic1-sw0")],
)
@pytest.mark.slow
def test_an_incident_is_exported_as_a_drill_that_passes(tmp_path, number, expected):
    trace = write(tmp_path, "t.csv", "part,day,event\nxpu0,1,start\nnic1-sw0,2,start\n")
    drill = tmp_path / "incident.yaml"
    fabriclab.availability("plain", failures=trace, spares=1, export=number, drill=drill, **SMALL)
    text = drill.read_text()
    assert all(piece in text for piece in expected.split(".*"))
    assert fabriclab.drill(drill, workers=0).ok


@pytest.mark.slow
def test_a_crash_of_software_is_exported_as_the_end_of_one_process(tmp_path):
    drill = tmp_path / "crash.yaml"
    rates = {"others": "never", "software": {"mtbf": "1d"}}
    servers = {"shape.xpus": 4, "shape.xpus_per_host": 2}
    fabriclab.availability(
        "dgx-h100", set=servers, size="1MiB", failures=rates, seeds=1, export=1, drill=drill
    )
    text = drill.read_text()
    assert "restart: xpu" in text
    assert "kill:" not in text
    assert "error: PeerUnreachable" in text
    assert fabriclab.drill(drill, workers=0).ok


@pytest.mark.slow
def test_the_drill_of_a_stall_survives_as_the_job_did(tmp_path):
    trace = write(tmp_path, "t.csv", "part,day,event\nnic1-sw0,10s,start\nnic1-sw0,15s,end\n")
    drill = tmp_path / "stall.yaml"
    fabriclab.availability("plain", failures=trace, export=1, drill=drill, **SMALL)
    assert "ok: true" in drill.read_text()
    assert fabriclab.drill(drill, workers=0).ok
