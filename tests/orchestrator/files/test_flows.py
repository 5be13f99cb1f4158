import pytest

from fabriclab import ConfigError
from fabriclab.model.job import Flow
from fabriclab.orchestrator.files.flows import read_flows
from tests.support import HOSTILE, run, write

PLAIN = "src,dst,size,start\n0,1,2000000,\n3,0,64KiB,1.5us\n"


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace(",", ";").encode(),
        PLAIN.replace(",", " , ").encode(),
        PLAIN.replace(",", "   ").encode(),
        PLAIN.replace("\n", ",,\n\n,,,\n").encode(),
        PLAIN.replace("src,dst", '"SRC", Dst').encode(),
        f"sep=,\nTraffic by src and size\n\n# it's \"new\n{PLAIN}# done".encode(),
        PLAIN.replace("src,dst,size,start", "Source,Destination,Bytes,Start time").encode(),
        b"From source to target by size\nsrc_rank,dstRank,size (KiB),start [us]\n0,1,2MB,0\n3,0,64,1.5",
        b"from to size (KiB) start_ns\n0 1 1953.125 0\n3 0 64 1500 # the last one\n",
        b"flow_id,src,dst,size_kb,start_us,end_us,note count\n7,0,1,2000,0,9,2\n8,3,0,65.536,1.5,9,two",
        b"src;dst;size;start\n0;1;2.000.000;\n3;0;0,0625MiB;1,5us\n",
        b'src,dst,size,start\n0,1,"2,000,000",0 # big, and first\n3,0,"65,536",1.5us\n',
        b"| src | dst | size | start |\n|---|:-:|--:|---|\n| 0 | 1 | 2 MB | |\n| 3 | 0 | 65 536 | 1.5 us |\n",
        b",src,dst,size,start,source,count\n0,0,1,2MB,0,trace A,\n1,3,0,64KiB,1.5us,trace B,\n",
        b'Size,owner,dst,src,start\n2E+06,"a, b",1.0,0,0\n65536,,0,3,1500 ns',
    ],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, saved):
    (tmp_path / "flows.csv").write_bytes(saved)
    assert read_flows(tmp_path / "flows.csv", 4) == [Flow(0, 1, 2_000_000, 0), Flow(3, 0, 65_536, 1_500_000)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", ":1: the file is empty"),
        ("0,1,5", ":1: no header"),
        ("src,dst,size", ":1: no flows"),
        ("src,dst\n0,1", ":1: size: the column is missing"),
        ("src,dst,size,strat\n0,1,5,1us", "did you mean 'start'?"),
        ("src,dst,size\n\n0,4,5", ":3: dst: '4' is not a rank; use 0 to 3"),
        ("src,dst,size\n#N/A,1,5\n0,1,5", ":2: src: '#N/A' is not a rank"),
        ("src,dst,size\n0,1,", ":2: size: an empty value"),
        ("src,dst,size,start\n0,1,4096,0\n2,1,40", ":3: start: the row ends before this column"),
        ("0,1,4096\n2,1,4096\nsrc,dst,size\n3,1,4096", ":1: is a flow, but stands above the header"),
        ("Run 7\n1KiB;0;1\nsize;src;dst\n1KiB;3;1", ":2: is a flow, but stands above the header"),
        ("src,dst,size,start,count\n0,1,5,0,100", ":2: count: unknown column, whose '100' could change"),
        ("src,dst,size,start,Anzahl\n0,1,5,0,100", ":2: Anzahl: unknown column, whose '100' could change"),
        ("src,dst,size,start,cap\n0,1,5,0,10 Gb/s", ":2: cap: unknown column"),
        ("src,dst,size,start,priority\n0,1,5,0,high", ":2: priority: unknown column"),
        ("src,dst,size,start,size_unit\n0,1,4,0,KiB", "write the unit after each number or in the header"),
        ("src,dst,size,start,\n0,1,4,0,KiB", ":2: 'KiB' is in a column with no heading"),
        ("src,dst,size,when\n0,1,4,12:00:01", ":2: when: unknown column"),
        ("src,dst,size,note\n0,1,4,096", ":2: size: 4,096 could be one number"),
        ("src,dst,size,note\n0,1,12,500", ":2: size: 12,500 could be one number"),
        ("src,dst,size,start\n0,1,4,000", ":2: size: 4,000 could be one number"),
        ("src,dst,size,note\n0,1,1,5MB", ":2: size: 1,5MB could be one number"),
        ("src,dst,size,start (us),note\n0,1,4096,1,5", ":2: start (us): 1,5 could be one number"),
        ("src;dst;size (KiB)\n0;1;1.500", "1.500 could be a fraction"),
        ('src,dst,size\n0,1,"1,500 MB"', "1,500 could be a fraction"),
        ("src,dst,size (Mb)\n0,1,5", ":1: size (Mb): 'Mb' is not a unit of size"),
        ("src,dst,bytes,length\n0,1,5,6", ":1: length: duplicate column"),
        ("src,dst,size\nxpu0,1,5", ":2: src: 'xpu0' is a name"),
        ("src,dst,size\n0,1,5\nTotal,,5", ":3: is a total"),
        ("id,src,dst,size\n1,0,1,5\nTotal,0,1,5", ":3: is a total"),
        ("src,dst,size\n,,KiB\n0,1,5", ":2: is a row of units"),
        (",,KiB\nsrc,dst,size\n0,1,5", ":1: is a row of units"),
        ("src,dst,size,start\n0,1,5,####", ":2: start: '####' is not a time"),
        ("src,dst,size\n0,1,1,000", ":2: has 4 values"),
        ("src;dst;size\n0;1;2.000", ":2: size: 2.000 could be"),
        ("src,dst,size,start\n0,1,5,3", ":2: start: 3 has no unit"),
        ('src,dst,size,note\n0,1,5,"open\n1,0,5,', "check its quotes"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(ConfigError) as caught:
        read_flows(write(tmp_path, "flows.csv", text), 4)
    assert message in str(caught.value)


@pytest.mark.parametrize(("half", "expected"), [("0,5", 1_125_000), ("0.5", 1_125_000_000)])
def test_other_numbers_show_what_a_comma_before_three_digits_means(tmp_path, half, expected):
    path = write(tmp_path, "flows.csv", f"src;dst;size;start (us)\n0;1;8;1,125\n0;1;8;{half}\n")
    assert [flow.start for flow in read_flows(path, 4)] == [expected, 500_000]


def test_small_sizes_beside_other_numbers_are_not_taken_for_split_ones(tmp_path):
    path = write(tmp_path, "flows.csv", "src,dst,size,start (ns),id,note\n0,1,64,100,200,first\n")
    assert read_flows(path, 4) == [Flow(0, 1, 64, 100_000)]


def test_flows_start_when_asked_and_are_reported_in_the_files_order(tmp_path):
    path = write(tmp_path, "flows.csv", "src,dst,size,start\n1,0,100001,1ms\n0,1,0,\n2,2,5,\n0,1,70000,")
    flows = run(flows=path, set=HOSTILE).flows
    assert [(flow.src, flow.size, flow.start_us) for flow in flows] == [
        (1, 100_001, 1000),
        (0, 0, 0),
        (2, 5, 0),
        (0, 70_000, 0),
    ]
    assert all(0 < flow.end_us - flow.start_us < 500 for flow in flows)


@pytest.mark.parametrize(
    "text",
    [
        "src,dst,size,size_in\n0,1,4,megabytes\n",
        "Flow sizes in MB\nsrc,dst,size\n0,1,4\n",
        "# unit: KiB\nsrc,dst,size\n0,1,4\n",
    ],
)
def test_a_unit_that_stands_apart_from_its_sizes_is_not_dropped(tmp_path, text):
    with pytest.raises(ConfigError, match=r"in the header"):
        read_flows(write(tmp_path, "f.csv", text), 2)


def test_a_title_may_repeat_the_unit_of_the_header(tmp_path):
    (flow,) = read_flows(write(tmp_path, "f.csv", "Sizes in MB\nsrc,dst,size (megabytes)\n0,1,4\n"), 2)
    assert flow.size == 4_000_000
