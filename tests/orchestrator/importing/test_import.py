import gzip
import statistics
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fabriclab
from fabriclab.cli.shared.terminal import Terminal
from fabriclab.model.job import Flow
from fabriclab.orchestrator.files.flows import read_flows
from fabriclab.orchestrator.importing.convert import convert
from fabriclab.orchestrator.importing.formats import FORMATS, TopologyFormat
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.orchestrator.importing.files import FILES
from tests.support import cli, cli_json, counted, write


def imported(folder, text, **options):
    (folder / "given").write_bytes(text if isinstance(text, bytes) else text.encode())
    done = convert(folder / "given", options.pop("named", None), options, Terminal().spell)
    return done, write(folder, "ours", done.text)


def cables_of(path):
    topology = load_topology(path)
    links = topology.links[::2]
    return {topology.wiring.cable_name(n): (link.rate, link.delay, link.loss) for n, link in enumerate(links)}


def body(done):
    return [line for line in done.text.splitlines() if not line.startswith("#")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("hpcc-topology", (4, 2, 6)),
        ("simai-topology", (4, 3, 8)),
        # A router and a cable to it for each NPU; 6 rings and 6 triangles inside, and 9 switches of two.
        ("astra-network", (18, 18 + 9, 18 + 6 * 3 + 6 * 3 + 9 * 2)),
        ("htsim-topo", (12, 4 + 6 + 3, 12 + 12 + 12)),
    ],
)
def test_a_topology_is_recognised_checks_and_runs(tmp_path, name, counts):
    told = cli_json("import", write(tmp_path, "given", FILES[name]), "--out", tmp_path / "ours.yaml")
    checked = cli_json("check", tmp_path / "ours.yaml")
    assert told["format"] == name and told["notes"] and not told["warnings"]
    assert [tuple(each[key] for key in ("xpus", "switches", "cables")) for each in (told, checked)] == [
        counts
    ] * 2
    assert fabriclab.run(tmp_path / "ours.yaml", size="16KiB").ok


def test_ns3s_units_ids_and_the_last_of_a_repeated_link(tmp_path):
    usual = 100e9, 1e6, 0
    assert cables_of(imported(tmp_path, FILES["hpcc-topology"])[1]) == {
        "nic0-sw0": usual,
        "sw0-nic1": usual,
        "nic1-sw1": usual,
        "sw1-nic2": usual,
        "nic3-sw1": (100e9, 25_000, 0.01),
        "sw1-sw0": (400e9, 1e6, 0),
    }
    assert "dropped: 1 of the links (on lines 8)" in imported(tmp_path, FILES["hpcc-topology"])[0].text


def test_astras_gigabytes_are_binary_and_its_first_dimension_is_innermost(tmp_path):
    cables = cables_of(imported(tmp_path, FILES["astra-network"])[1])
    assert cables["upsw0-upsw2"] == (200 * 2**33, 50_000, 0)
    assert cables["upsw1-upsw7"] == cables["upsw10-upsw16"] == (100 * 2**33, 936_250, 0)
    assert cables["nic4-sw4"] == cables["nic13-sw4"] == (12.5 * 2**33, 2e6, 0)


def test_htsims_pods_bundles_and_switch_latency(tmp_path):
    path = imported(tmp_path, FILES["htsim-topo"])[1]
    cables = cables_of(path)
    assert [name for name in cables if "leaf2" in name] == [f"nic{n}-leaf2" for n in (6, 7, 8)] + [
        f"leaf2-spine{n}" for n in (3, 4, 5)
    ]
    assert [name for name in cables if "core1" in name] == [
        f"spine{n}-core1{k}" for n in (1, 4) for k in ("", ":1")
    ]
    assert (cables["nic0-leaf0"], cables["spine0-core0"]) == ((200e9, 5e5, 0), (100e9, 1e6, 0))
    assert [each.latency for each in load_topology(path).switches.values()] == [20_000] * 4 + [0] * 9


@pytest.mark.parametrize(("hosts", "routers"), [(3, 0), (5, 5)])
def test_a_graph_with_no_switch_gets_routers_only_if_it_needs_them(tmp_path, hosts, routers):
    links = "".join(f"{n} {(n + 1) % hosts} 25Gbps 0.005ms 0\n" for n in range(hosts))
    done, path = imported(tmp_path, f"{hosts} 0 {hosts}\n\n{links}")
    assert done.counts == {"xpus": hosts, "switches": routers, "cables": hosts + routers}
    assert fabriclab.run(path, size="4KiB").ok


def test_links_past_the_count_are_left_out_by_name(tmp_path):
    text = FILES["hpcc-topology"].replace("6 2 7", "6 2 6") + "2 1 1Gbps 1us 0\n\nFirst line: the counts\n"
    done = cli("import", write(tmp_path, "t.txt", text), "--out", tmp_path / "t.yaml")
    assert done.returncode == 0 and "cables: 6" in done.stdout and "from line 12 on" in done.stdout
    assert "the 2 more on lines 9 to 10 are left out (1-0, 2-1)" in done.stderr


def test_a_last_number_that_may_be_cut_is_pointed_out(tmp_path):
    assert "stops at 40 with no end of line" in imported(tmp_path, FILES["htsim-cm"][:-2])[0].notes[-1]


def test_hpccs_flows_start_at_the_first_and_follow_their_topologys_ids(tmp_path):
    rest = (5000, 0), (70_000, 1_500_000), (1, 250 * 10**9)
    topology = str(write(tmp_path, "t", FILES["hpcc-topology"]))
    for text in (FILES["hpcc-flows"], FILES["hpcc-flows"].replace(" 100", "")):
        for options, pairs in (
            ({}, [(2, 3), (4, 3), (5, 2)]),
            ({"topology": topology}, [(0, 1), (2, 1), (3, 0)]),
        ):
            expected = [Flow(*pair, *more) for pair, more in zip(pairs, rest, strict=True)]
            assert read_flows(imported(tmp_path, text, **options)[1], 8) == expected
    assert imported(tmp_path, "0\n")[0].counts["flows"] == 0


def test_the_dcqcn_simulators_flows_count_packets(tmp_path):
    whole_seconds = "1\n2 3 3 5000 2 10\n"
    topology = str(write(tmp_path, "t", FILES["hpcc-topology"]))
    for text, options, expected in (
        (FILES["dcqcn-flows"], {}, [Flow(2, 3, 5_000_000, 0), Flow(4, 3, 1000, 1_500_000)]),
        (whole_seconds, {"named": "dcqcn", "packet_size": "4KiB"}, [Flow(2, 3, 5000 * 4096, 0)]),
        (whole_seconds, {"named": "hpcc-flows"}, [Flow(2, 3, 2, 0)]),
        # Only the topology's 100 Gb/s leave it time to finish.
        ("1\n2 3 3 10000 2.0 2.001\n", {"topology": topology}, [Flow(0, 1, 10**7, 0)]),
    ):
        assert read_flows(imported(tmp_path, text, **options)[1], 8) == expected
    with pytest.raises(fabriclab.ConfigError, match="use --format dcqcn-flows"):
        imported(tmp_path, FILES["dcqcn-flows"], named="hpcc-flows")


@pytest.mark.parametrize(
    ("heading", "options", "size"),
    [
        ("size_kb,cdf", {}, 16_000),
        ("Flow size (MiB);CDF", {}, 16 * 2**20),
        ("size/kB cdf", {}, 16_000),
        ("sizeKB cdf", {}, 16_000),
        ("# Sizes in kilobytes, measured for 5 ms at 10 Gb/s", {}, 16_000),
        ("size cdf\n[kbit] [%]", {}, 2000),
        ("# Web search, with a mean of 1.7 MB\nbytes,cdf", {}, 16),
        ("size_pkts cdf", {"packet_size": "1460"}, 16 * 1460),
    ],
)
def test_a_distribution_has_the_unit_of_its_heading(tmp_path, heading, options, size):
    path = imported(tmp_path, f"{heading}\n16 0\n16 1\n", **options)[1]
    assert {flow.size for flow in read_flows(path, 8)} == {size}


@pytest.mark.parametrize(
    "text",
    [
        "cdf,size_kb\n0,100\n1,100\n",
        ",size_kb,cdf\n0,100,0\n1,100,1\n",
        "Flow size (KB);CDF;note\n100;0;low\n100;1;high\n",
    ],
)
def test_a_distributions_columns_are_found_by_their_names(tmp_path, text):
    assert {flow.size for flow in read_flows(imported(tmp_path, text)[1], 8)} == {100_000}


def test_a_distribution_in_three_columns_is_read_once_its_unit_is_given(tmp_path):
    path = imported(tmp_path, "6 1 0\n6 1 1\n", packet_size="1460")[1]
    assert {flow.size for flow in read_flows(path, 8)} == {6 * 1460}


def test_a_matrix_asks_for_its_unit_only_where_that_matters(tmp_path):
    assert [
        each.size for each in fabriclab.run("plain", flows=imported(tmp_path, FILES["htsim-cm"])[1]).flows
    ] == [20_000, 4086, 4086]
    late = FILES["htsim-cm"].replace("msg start 0", "msg start 2500")
    with pytest.raises(fabriclab.ConfigError, match=r":6: start: .*--start-unit"):
        imported(tmp_path, late)
    starts = [read_flows(imported(tmp_path, late, start_unit=unit)[1], 4)[2].start for unit in ("ps", "us")]
    assert starts == [2500, 2500 * 10**6]


@pytest.mark.slow
@pytest.mark.parametrize("text", [FILES["flow-size-cdf"], "size,cdf\n1000,0.25\n3000,0.75\n11000,1"])
def test_drawn_flows_have_the_distribution_and_the_load(tmp_path, text):
    done, path = imported(tmp_path, text, count="8000", ranks="3", load="50%", rate="100Gbps")
    flows, mean = read_flows(path, 3), 0.25 * 1000 + 0.5 * 2000 + 0.25 * 7000
    assert "a mean of 3,000 bytes" in done.text and all(each.src != each.dst for each in flows)
    assert statistics.fmean(each.size for each in flows) == pytest.approx(mean, rel=0.04)
    assert statistics.fmean(each.size == 1000 for each in flows) == pytest.approx(0.25, abs=0.02)
    assert 8 * done.counts["bytes"] / (flows[-1].start / 1e12) == pytest.approx(3 * 50e9, rel=0.06)


@pytest.mark.parametrize("name", list(FORMATS))
def test_a_file_as_people_save_it_gives_the_same(tmp_path, name):
    text = FILES[name]
    saved = [
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        "\n" + text.replace("\n", " \t\n\n"),
    ]
    if name != "astra-network":
        saved += [text.replace(" ", each) for each in ("\t", "   ", ",", ";")]
        saved.append("".join(f"\x1b[32m{line}\x1b[0m\n" for line in text.splitlines()))
    expected = body(imported(tmp_path, text)[0])
    assert [body(imported(tmp_path, each)[0]) for each in saved] == [expected] * len(saved)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("", "is empty"),
        (b"\x89PNG\0\0", "not a text file"),
        (gzip.compress(b"3 1 2", mtime=0), "gunzip"),
        ("Dear all,\nhere it is", "--format"),
        ("MICRO\n1\nconv1 -1 5 NONE 0 5 NONE 0 5 ALLREDUCE 1024 5", "is a workload"),
        ('{"scheduling-policy": "LIFO"}', "system JSON"),
        (FILES["hpcc-topology"][:-30], r":8: it declares 7 links and has only 5"),
        (
            FILES["hpcc-topology"].replace("6 2 7", "6 2 8") + "Topology: as in the paper, or so",
            r":10: it declares 8 links",
        ),
        (FILES["hpcc-flows"].replace("5000 2", "5000 2 10"), ":2: has 7 columns"),
        (FILES["hpcc-flows"].replace("3 100 70000", "3 70000"), ":3: has 5 columns"),
        (FILES["flow-size-cdf"].replace("1000 0", "1k 0"), ":1: size: '1k' is no number"),
        ("1\n2 1 3 5000 2 10\n", ":2: could end in .* --format dcqcn-flows"),
        ("1\n2 1 3 10000 2.0 2.001\n", ":2: .* before the stop at 2.001 s"),
        ("1\n2 1 3 5,000 2\n", ":2: size: '5,000' is no number"),
        ('1\n2,1,3,"5,000",2\n', ":2: size: '5,000' is no number"),
        ("1\n2 1 3 100 5.000 2\n", ":2: size: 5.000 could be a fraction"),
        ("# src dst pg port size_kb start\n" + FILES["hpcc-flows"], ":1: a title speaks of kb"),
        ("src dst pg port size start(us)\n" + FILES["hpcc-flows"], ":1: a title speaks of us"),
        ("6 1 0\n9 1 1\n", ":1: is a distribution in ns-2's three columns.*--packet-size"),
        ("6 KB 0\n9 MB 1\n", ":1: the middle column"),
        ("size,unit,cdf\n6,KB,0\n9,MB,1\n", ":2: KB: a unit has its own column"),
        ("size,cdf\n#DIV/0!,0\n6,0.5\n9,1\n", ":2: size: '#DIV/0!' is no number"),
        ("size,cdf\n3,\n6,0.5\n9,1\n", ":2: expected 2 columns"),
        ("1\n2,1,3,100,5000,\n", ":2: seems to end in a port and a size"),
        ("packets cdf\n6 0\n9 1\n", ":1: the sizes are in packets"),
        ("# In KB\nbytes cdf\n6 0\n9 1\n", ":2: sizes have several units"),
        ("size_Mb cdf\n6 0\n9 1\n", ":1: the heading: 'Mb'"),
        ("1.000;0\n30.000;1\n", ":2: size: 30.000 could be a fraction"),
        ("1k 5%\n3000 100\n", ":1: size: '1k' is no number"),
        (FILES["htsim-cm"].replace("size 20000", "size 0"), ":4: size: 0 .* until the simulation ends"),
        (
            FILES["htsim-cm"].replace("Triggers 0", "Failures 1")
            + "\nfailure switch_type AGG switch_id 0 link_id 1",
            ":7: failure: .*--fault down=",
        ),
        (FILES["htsim-cm"].replace("Triggers 0", "Failures 2"), ":3: Failures"),
        (FILES["hpcc-topology"].replace("2 0 100", "2 6 100"), r":3: a node's id"),
        (FILES["hpcc-topology"].replace("2 0 100", "2 2 100"), "to itself"),
        (FILES["hpcc-topology"].replace("12.5GB/s", "12.5"), r":6: rate: .*no unit"),
        (FILES["hpcc-topology"].replace("6 2 7", "7 2 7"), "host 6 has no path"),
        ("99999999999 1 1\n0\n", "the limit is 32,768"),
        ("9 1 99999999999\n0\n", "the limit is 40,000"),
        ("99999999999\n", "the limit is 100,000"),
        (FILES["astra-network"].replace("3, 3, 2", "3, 9999, 2"), "the limit is"),
        (FILES["astra-network"].replace(", 2000", ""), r":5: latency: expected a list"),
        (FILES["astra-network"].replace("Ring,", "Torus,"), r":2: topology: 'Torus'"),
        (
            FILES["htsim-topo"].replace("Radix_Up 2", "Radix_Up 4"),
            r":16: radix_up: the other figures make it 2",
        ),
        (FILES["htsim-topo"].partition("Tier 2")[0], "without tier 2"),
        (FILES["htsim-cm"].replace("Triggers 0", "Triggers 1"), ":3: triggers"),
        (FILES["htsim-cm"].replace("Connections 3", "Connections 4"), "declares 4 connections and holds 3"),
        (FILES["htsim-cm"].replace("0->3", "0->4"), ":4: a node"),
        (FILES["flow-size-cdf"].replace("11000 100\n", ""), "may be cut short"),
        (FILES["flow-size-cdf"].replace("75", "5"), ":3: sizes and shares"),
        ("1000;0\n3000;0,5\n5000;1", "decimal point"),
    ],
)
def test_a_bad_file_is_refused_with_its_reason(tmp_path, text, told):
    with pytest.raises(fabriclab.ConfigError, match=told):
        imported(tmp_path, text)


@pytest.mark.parametrize("flags", [["--out=given"], ["--format=hpcc"], ["--format=cdf"], ["--start-unit=us"]])
def test_a_refusal_writes_nothing(tmp_path, flags):
    given = write(tmp_path, "given", FILES["hpcc-topology"])
    done = cli("import", "given", "--out=new", *flags, cwd=tmp_path)
    assert done.returncode == 2 and done.stderr.count("\n") == 1
    assert list(tmp_path.iterdir()) == [given] and given.read_text() == FILES["hpcc-topology"]


def test_a_files_name_stays_a_comment(tmp_path):
    done = convert(write(tmp_path, "a\nfaults: [{kill: sw0}]", FILES["hpcc-topology"]), None, {})
    assert load_topology(write(tmp_path, "ours", done.text)).faults == []


DAMAGE = st.sampled_from(
    [*"0123456789 \n-.e#:[]>,\0é²", "", "1e99", "99999999", "nan", "-1", "Tier 1\n", "null", "0 "]
)


@counted(300, 30_000)
def test_no_reader_crashes_on_damage_and_what_it_writes_can_be_read(tmp_path, count):
    edits = st.lists(
        st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 1, 4, 30, 999]), DAMAGE), min_size=1, max_size=3
    )

    @settings(max_examples=count)
    @given(st.sampled_from(list(FORMATS)), edits, st.sampled_from([None, None, None, *FORMATS]))
    def survives(name, edits, named):
        text = FILES[name]
        for share, length, insertion in edits:
            text = text[: (at := int(share * len(text)))] + insertion + text[at + length :]
        try:
            done, path = imported(tmp_path, text, named=named)
        except fabriclab.ConfigError as error:
            assert str(error).startswith(str(Path(tmp_path, "given"))) and "\n" not in str(error)
            return
        if isinstance(FORMATS[done.format], TopologyFormat):
            assert load_topology(path).wiring.cables == done.counts["cables"]
        elif done.counts["flows"]:
            assert len(read_flows(path, 32_768)) == done.counts["flows"]

    survives()


def test_the_name_of_ns3_in_a_comment_is_no_unit(tmp_path):
    source = tmp_path / "flows.txt"
    source.write_text("# As ns-3 users write it.\n1\n1 0 3 101 1000 0.1\n")
    fabriclab.import_file(source, out=tmp_path / "flows.csv")
    assert "1,0,1000" in (tmp_path / "flows.csv").read_text()
