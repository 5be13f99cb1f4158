"""Keys, roles, and what happens to messages that are none. All traffic goes to this test's own cluster."""

import contextlib
import json
import random
import socket
import stat
import threading

import msgspec
import psutil
import pytest
import zmq

from fabriclab import ConfigError
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from fabriclab.nodes.job_kinds.user_code import FunctionProgram
from fabriclab.numerics import values
from fabriclab.orchestrator.cluster.client import Client
from fabriclab.orchestrator.cluster.messages import (
    ClusterTopology,
    ControlRequest,
    GetStatus,
    GetTopology,
    Submit,
)
from fabriclab.runtime.ipc.auth import dial_as
from fabriclab.runtime.ipc.handshake import own_version
from fabriclab.runtime.ipc.keys import make_keys, read_key, write_key
from tests.orchestrator.cluster.driving import LocalCluster, eventually
from tests.support import ROOT, write


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("shared") / "cluster").up("--workers=2", agents=2) as cluster:
        cluster.address = json.loads((cluster.folder / "cluster.json").read_text())["address"]
        yield cluster


def key_of(cluster, role):
    return cluster.folder / "keys" / f"{role}.key"


def listening(cluster):
    ends = (each for process in cluster.processes() for each in process.net_connections("tcp"))
    return [each.laddr for each in ends if each.status == psutil.CONN_LISTEN]


@contextlib.contextmanager
def dialled(address, key, server_role="orchestrator"):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.reconnect_ivl = 10_000
        if key:
            dial_as(dealer, key, server_role)
        dealer.connect(f"tcp://{address}")
        yield dealer


@pytest.mark.slow
def test_keys_are_the_owners_alone_and_everything_listens_on_loopback(cluster):
    assert {stat.S_IMODE(file.stat().st_mode) for file in cluster.folder.glob("keys/*")} == {0o600}
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in (cluster.folder, cluster.folder / "keys")} == {
        0o700
    }
    assert [end.ip for end in listening(cluster)] == ["127.0.0.1"] * 5


@pytest.mark.slow
def test_no_key_a_strangers_key_and_a_workers_key_get_nothing(cluster, tmp_path):
    ours = read_key(key_of(cluster, "admin"))
    foreign = make_keys()[2]
    # It knows the cluster's public key, which is no secret.
    stranger = msgspec.structs.replace(
        foreign, publics=foreign.publics | {"orchestrator": ours.publics["orchestrator"]}
    )
    question = msgspec.msgpack.encode(ControlRequest(own_version(), GetStatus()))
    for key in (None, foreign, stranger, read_key(key_of(cluster, "worker")), ours):
        with dialled(cluster.address, key) as dealer:
            dealer.send(question, zmq.DONTWAIT)
            assert bool(dealer.poll(30_000 if key is ours else 300)) == (key is ours)
    assert cluster.logged("refused an unknown key") and cluster.logged("refused the worker key")
    write_key(stranger, tmp_path / "stranger.key")
    done = cluster.call("status", "--key", tmp_path / "stranger.key")
    assert (done.status, done.out) == (2, "") and "refused this admin key" in done.error


def test_a_peer_that_hangs_up_is_not_said_to_refuse_the_key(cluster):
    with socket.create_server(("127.0.0.1", 0)) as tunnel:
        hanging_up = threading.Thread(target=lambda: tunnel.accept()[0].close())
        hanging_up.start()
        done = cluster.call("status", "--key", key_of(cluster, "admin"), "--address", tunnel.getsockname()[1])
        hanging_up.join()
    assert done.status == 2 and "refused" not in done.error
    assert all(words in done.error for words in ("hung up", "tunnel", "another cluster's"))


def test_a_key_that_others_can_read_is_not_used(cluster, tmp_path):
    copy = write(tmp_path, "copy.key", key_of(cluster, "viewer").read_text())
    copy.chmod(0o644)
    assert "chmod 600" in cluster.call("status", "--key", copy).error
    copy.chmod(0o600)
    assert cluster.call("status", "--key", copy, "--address", cluster.address).status == 0


@pytest.mark.slow
def test_each_role_may_do_its_part_and_no_more(cluster, tmp_path):
    program = ROOT / "examples/allreduce.py"
    drill = write(tmp_path, "d.yaml", f"topology: plain\njob: {{program: {program}}}")
    deeds = {
        "viewer": [["status"], ["logs"]],
        "operator": [["submit", "--size=8"], ["fault", "up=nic0-sw0"], ["fault", "--clear"]],
        "admin": [
            ["submit", "--program", program],
            ["submit", drill],
            ["submit", "--size=64", "--algo", ROOT / "examples/one_shot.py"],
        ],
    }
    for held, role in enumerate(deeds):
        for needed, commands in enumerate(deeds.values()):
            for words in commands:
                done = cluster.call(*words, "--key", key_of(cluster, role))
                assert (done.status, f"the {role} key may not" in done.error) == (
                    (0, False) if held >= needed else (2, True)
                )
    assert "may not stop" in cluster.call("down", "--key", key_of(cluster, "operator")).error
    assert cluster.call("cancel", "--key", key_of(cluster, "viewer")).status == 2 and cluster.logged(
        "refused: the viewer key"
    )


def test_an_operator_with_a_client_of_their_own_still_runs_no_code(cluster, tmp_path):
    proof = tmp_path / "ran"
    code = write(
        tmp_path, "code.py", f"open({str(proof)!r}, 'w')\nasync def allreduce(group, x, op, state): ..."
    )
    plain = CollectiveProgram(
        collective="allreduce", size=8, dtype="fp32", op="sum", root=0, max_bytes=8, algo="ring"
    )
    with contextlib.closing(Client(cluster.address, read_key(key_of(cluster, "operator")))) as client:
        fabric = client.ask(GetTopology(), ClusterTopology).written
        attempts = [
            (fabric, msgspec.structs.replace(plain, algo=str(code))),
            (fabric, FunctionProgram("main", b"")),
            (fabric | {"transport": {"congestion": str(code)}}, plain),
        ]
        for topology, program in attempts:
            with pytest.raises(ConfigError, match="may not run code"):
                client.ask(
                    Submit(topology, JobSet.of_one(program, ranks=2, params=values.pack({})), 0, None), int
                )
        for program, ranks in (
            (plain, 99),
            (msgspec.structs.replace(plain, dtype="object"), 2),
            (msgspec.structs.replace(plain, collective="scan"), 2),
        ):
            with pytest.raises(ConfigError):
                client.ask(Submit(fabric, JobSet.of_one(program, ranks=ranks, params=b""), 0, None), int)
    assert not proof.exists()


@pytest.mark.slow
def test_malformed_and_oversized_messages_are_dropped_and_logged_and_the_job_goes_on(cluster):
    cluster.endless_job()
    noise = random.Random(0).randbytes(200)
    worker = read_key(key_of(cluster, "worker"))

    def is_logged(text, action):
        """Warnings are limited to so many a second, so it tries again."""
        before = len(cluster.logged(text))
        eventually(lambda: (action(), len(cluster.logged(text)) > before)[1])

    with dialled(cluster.address, read_key(key_of(cluster, "viewer"))) as dealer:
        for parts, text in (
            ([noise], "dropped a request"),
            ([b"", noise], "dropped a request"),
            ([bytes(2**25 + 1)], "the limit is 32 MiB"),
        ):
            is_logged(text, lambda parts=parts: (dealer.send_multipart(parts), dealer.recv()))
    ours = {each.laddr for each in psutil.Process(cluster.orchestrator.pid).net_connections("tcp")}
    for end in listening(cluster):

        def send_raw(end=end):
            with socket.create_connection(end) as plain:
                plain.sendall(b"\xff" + bytes(8) + b"\x7f" + noise)

        is_logged("did not speak CURVE", send_raw)
        if f"{end.ip}:{end.port}" != cluster.address:
            with dialled(
                f"{end.ip}:{end.port}", worker, "orchestrator" if end in ours else "worker"
            ) as dealer:
                is_logged(
                    "dropped a malformed message from a worker"
                    if is_join_port(cluster, end)
                    else "no message for",
                    lambda: dealer.send(noise),
                )
    cluster.wait_for_steps()


def is_join_port(cluster, end):
    return (
        json.loads((cluster.folder / "cluster.json").read_text())["workers_address"] == f"{end.ip}:{end.port}"
    )
