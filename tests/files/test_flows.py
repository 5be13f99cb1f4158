import pytest

from fabriclab import ConfigError
from fabriclab.nodes.jobs.spec import Flow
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
        ("src,dst,size,strat\n0,1,5,1us", ":1: strat: unknown column; did you mean 'start'?"),
        ("src,dst,size\n\n0,4,5", ":3: dst: '4' is not a rank; use 0 to 3"),
        ("src,dst,size\n#N/A,1,5\n0,1,5", ":2: src: '#N/A' is not a rank"),
        ("src,dst,size\n0,1", ":2: size: an empty value"),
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
