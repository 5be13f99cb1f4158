"""scapy and tshark read the files; neither shares code with us."""

import subprocess
from collections import Counter

import numpy as np
import pytest

import fabriclab
from fabriclab.orchestrator.results import capture
from tests.support import cli, servers

TENSOR = np.random.default_rng(0).normal(size=25_001).astype(np.float16)
INCAST = {
    "workload": "incast",
    "size": "512KiB",
    "set": {"switch.pause_above": "64KiB", "switch.ecn": ["8KiB", "64KiB"]},
}


async def put(xpu):
    window = await xpu.window(np.zeros_like(TENSOR))
    await xpu.compute("100us")
    if xpu.rank == 0:
        await window.put(1, 0, TENSOR)


def captured(folder, *job, topology="rocev2", link="nic0-*", **options):
    return fabriclab.run(topology, *job, capture=link, out=folder, **options), folder / "capture.pcapng"


def packets_in(path):
    from scapy.contrib import roce  # noqa: F401
    from scapy.utils import rdpcap

    return rdpcap(str(path))


def tshark(path, *fields, where="frame", flags=()):
    columns = [word for field in fields for word in ("-e", field)]
    command = [
        "tshark",
        "-r",
        path,
        *flags,
        "-o",
        "ip.check_checksum:TRUE",
        "-Y",
        where,
        "-T",
        "fields",
        *columns,
    ]
    return [
        line.split("\t")
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_scapy_finds_the_tensor_the_wires_pace_and_right_checksums(tmp_path):
    packets = packets_in(captured(tmp_path, put, ranks=2)[1])
    writes = [
        each
        for each in packets
        if each["IP"].src == "10.0.0.1" and each.time > 100e-6 and each["BTH"].opcode != 0x11
    ]
    assert [each["BTH"].opcode for each in writes] == [6] + [7] * 11 + [8]
    assert np.diff([each["BTH"].psn for each in writes]).tolist() == [1] * 12
    body = b"".join(bytes(each["BTH"].payload) for each in writes)
    assert int.from_bytes(body[12:16]) == TENSOR.nbytes and writes[-1]["BTH"].padcount == 2
    assert body[16:-2] == TENSOR.tobytes()
    # 4,096 bytes, 62 of headers and 20 of preamble and gap, at 400 Gb/s.
    assert float(writes[11].time - writes[1].time) == pytest.approx(10 * 4178 * 8 / 400e9, abs=1e-9)
    for packet in packets:
        again = packet.copy()
        del again["IP"].chksum, again["BTH"].icrc
        assert bytes(again) == bytes(packet)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_an_acknowledgements_msn_counts_the_messages_up_to_its_psn(tmp_path):
    result, path = captured(tmp_path, size="256KiB", ranks=2, algo="ring", set={"links.loss": 0.03})
    packets = [each for each in packets_in(path) if "BTH" in each]
    ends_of_messages = {
        each["BTH"].psn for each in packets if each["IP"].src == "10.0.0.1" and each["BTH"].opcode in (8, 10)
    }
    answers = [each for each in packets if each["IP"].dst == "10.0.0.1" and "AETH" in each]
    for each in answers:
        # A NAK names the first frame that is missing, and an ACK the last that arrived.
        first_missing = each["BTH"].psn if each["AETH"].syndrome == 0x60 else each["BTH"].psn + 1
        assert each["AETH"].msn == sum(psn < first_missing for psn in ends_of_messages)
    assert result.counters.retransmitted and answers[-1]["AETH"].msn >= 4


@pytest.mark.tools
def test_tshark_finds_the_tensor(tmp_path):
    path = captured(tmp_path, put, ranks=2)[1]
    rows = tshark(
        path,
        "data.data",
        "frame.interface_name",
        where="ip.src == 10.0.0.1 and frame.time_epoch > 0.0001 and data",
    )
    assert bytes.fromhex("".join(data for data, _ in rows))[: TENSOR.nbytes] == TENSOR.tobytes()
    assert {name for _, name in rows} == {"nic0->leaf0"}


@pytest.mark.tools
@pytest.mark.parametrize(
    ("topology", "job"),
    [
        ("rocev2", INCAST),
        ("rocev2", {"size": "64KiB", "set": {"links.loss": 0.03, "links.corrupt": 0.03}}),
        ("uec", {"workload": "incast", "size": "512KiB"}),
        ("upn512", {"size": "64KiB", "dtype": "int32", "algo": "switch"}),
        ("ualink", {"workload": "moe"}),
    ],
)
def test_tshark_finds_no_malformed_frame_and_what_the_devices_counted(tmp_path, topology, job):
    result, path = captured(tmp_path, topology=topology, link="*", **job)
    # A dispatch of 8 tokens starts with the bytes of IPv4's EtherType, so it needs the manual's flag.
    flags = ["--disable-heuristic", "eth_over_ib"] * (job.get("workload") == "moe")
    assert (
        tshark(path, "frame.number", where="_ws.malformed or _ws.expert.severity >= warning", flags=flags)
        == []
    )
    fields = "infiniband.bth.opcode", "ip.dsfield.ecn", "macc.opcode", "frame.time_epoch"
    rows = tshark(path, *fields)
    ecn = Counter(row[1] for row in rows if row[0] in ("6", "7", "8", "10"))
    if not result.counters.trimmed + result.counters.corrupted:
        assert ecn["2"] + ecn["3"] == result.counters.frame_hops
    assert bool(ecn["3"]) == bool(result.counters.marked)
    assert result.counters.pauses <= sum(row[2] == "0x0101" for row in rows) <= 2 * result.counters.pauses
    assert [row[3] for row in rows] == sorted(row[3] for row in rows)


def test_without_a_folder_no_earlier_capture_is_overwritten_and_a_replay_has_the_same(tmp_path):
    run = "run", "plain", "--size=4KiB", "--workers=0"
    assert "capture    capture.pcapng" in cli(*run, "--capture=nic0-sw0", cwd=tmp_path).stdout
    cli(*run, "--out=kept", cwd=tmp_path)
    assert "capture-2.pcapng" in cli("replay", "kept", "--capture=sw0-nic0", cwd=tmp_path).stdout
    assert (tmp_path / "capture.pcapng").read_bytes() == (tmp_path / "capture-2.pcapng").read_bytes()


@pytest.mark.parametrize("flags", [["--capture=nic9-sw0"], ["--capture=nic0-sw0", "--set=transport.burst=4"]])
def test_a_capture_that_cannot_be_made_is_refused(tmp_path, flags):
    done = cli("run", "plain", *flags, cwd=tmp_path)
    assert done.returncode == 2 and "--capture" in done.stderr and not list(tmp_path.iterdir())


def test_a_capture_stops_at_its_limit_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "MAX_BYTES", 20_000)
    with pytest.warns(UserWarning, match="the capture stops at"):
        result, path = captured(tmp_path, size="128KiB")
    assert result.ok and path.stat().st_size < 25_000


@pytest.mark.filterwarnings("ignore")
def test_each_queue_pair_has_its_own_number_source_port_and_psns(tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_text("src,dst,size\n" + "0,1,128KiB\n" * 2)
    _, path = captured(tmp_path / "run", flows=rows, set={"transport.connections": 2})
    psns = {}
    for each in packets_in(path):
        if each["IP"].src == "10.0.0.1" and each["BTH"].opcode != 0x11:
            psns.setdefault((each["BTH"].dqpn, each["UDP"].sport), []).append(each["BTH"].psn)
    numbers, source_ports = zip(*psns, strict=True)
    assert len(set(numbers)) == len(set(source_ports)) == 4
    assert list(psns.values()) == [list(range(16))] * 4


async def put_near_and_far(xpu):
    """Rank 1 shares rank 0's server. Rank 3 is on another rail, so rank 1 relays for it."""
    window = await xpu.window(np.zeros(4 * TENSOR.nbytes, np.uint8))
    for peer in (1, 3):
        await xpu.compute("100us")
        if xpu.rank == 0:
            await window.put(peer, 0, np.tile(TENSOR, 2).view(np.uint8))


@pytest.mark.tools
def test_tshark_follows_a_put_over_each_of_two_networks(tmp_path):
    topology = servers(4, 2, outer="rocev2", spines=0, planes=1)
    options = {"topology": topology, "set": {"scale_up.transport.mtu": 1024}}
    result, path = captured(tmp_path, put_near_and_far, link=["upnic0-*", "nic1-*"], **options)
    assert tshark(path, "frame.number", where="_ws.malformed or _ws.expert.severity >= warning") == []
    size = 2 * TENSOR.nbytes
    assert result.counters.relayed_bytes >= size
    for sender, receiver, puts in (("upnic0", "upnic1", 2), ("nic1", "nic3", 1)):
        sent = f'ip.src_host == "{sender}" and ip.dst_host == "{receiver}" and frame.time_epoch > 0.0001'
        fields = "infiniband.reth.va", "infiniband.reth.dmalen"
        firsts = tshark(path, *fields, where=f"{sent} and infiniband.bth.opcode == 6", flags=["-N", "nd"])
        bursts = [(int(offset, 16), int(length)) for offset, length in firsts]
        assert bursts == [(0, 2**16), (2**16, size - 2**16)] * puts


def test_only_the_captured_network_must_be_without_bursts(tmp_path):
    job = {"topology": servers(), "size": "4KiB", "set": {"scale_up.transport.burst": 4}}
    assert captured(tmp_path / "outer", link="nic0-*", **job)[0].burst == 4
    with pytest.raises(fabriclab.ConfigError, match=r"--set scale_up\.transport\.burst=1"):
        captured(tmp_path / "inner", link="upnic0-*", **job)
