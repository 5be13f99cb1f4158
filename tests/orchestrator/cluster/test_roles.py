"""Only an admin runs code or sees it. All requests go to this test's own cluster, on loopback.

The fields of a request are found by introspection, so one that is added later is tried too.
"""

import contextlib
import json
import pickle
import sys
import typing
from pathlib import Path

import msgspec
import pydantic
import pytest
from msgspec.structs import replace

from fabriclab import ConfigError, FabricError
from fabriclab.model.job import SourceFile
from fabriclab.model.job_options import JobOptions
from fabriclab.model.settings import UserController
from fabriclab.nodes.job import WORKLOADS
from fabriclab.nodes.job_kinds.point_to_point import Operation, PairProgram
from fabriclab.nodes.job_kinds.user_code import FileProgram, FunctionProgram
from fabriclab.nodes.script.program import ScriptProgram
from fabriclab.numerics import values
from fabriclab.orchestrator.cluster import messages
from fabriclab.orchestrator.cluster.client import Client
from fabriclab.orchestrator.control.crashes import Death
from fabriclab.orchestrator.experiments.drill.schema import DrillFile, Expect
from fabriclab.orchestrator.files.access import only_bundled_files
from fabriclab.orchestrator.files.catalog import DRILLS
from fabriclab.orchestrator.files.text import read_bytes
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.topology.faults.entries import FaultEntry
from fabriclab.orchestrator.topology.loading.load import load_topology
from fabriclab.orchestrator.topology.schema import TopologyFile
from fabriclab.runtime.ipc.keys import read_key
from tests.orchestrator.cluster.driving import LocalCluster, eventually
from tests.support import write
from tests.traces.files import layer, text

# The orchestrator, which writes down each time that it opens, imports or looks for something called bait.
WATCHED = """
import os, sys
touched = open(sys.argv.pop(1), "w", buffering=1)
def note(event, arguments):
    if event.startswith(("open", "import", "os.", "glob.", "subprocess.")) and "bait" in repr(arguments[:1]):
        print(event, arguments[0], file=touched)
sys.addaudithook(note)
real_stat = os.stat
os.stat = lambda *arguments, **options: note("os.stat", arguments) or real_stat(*arguments, **options)
from fabriclab.cli.main import main
main()
"""
# It serves as a program, an algorithm and a controller.
CODE = """
import fabriclab
open({ran!r}, "w").close()
class Mine(fabriclab.CongestionController): ...
async def main(xpu): ...
async def allreduce(group, x, op, state): ...
"""


class Bait:
    def __init__(self, folder):
        self.ran = folder / "ran"
        self.touched = folder / "touched"
        self.source = CODE.format(ran=str(self.ran))
        self.code = str(write(folder, "bait.py", self.source))
        self.profile = str(write(folder, "bait.yaml", f"transport: {{congestion: {self.code}}}"))
        self.file = SourceFile(self.code, self.source, {})

    def __reduce__(self):
        return open, (str(self.ran), "w")

    def require_untouched(self, cluster):
        eventually(
            lambda: all(job["state"] not in ("queued", "running") for job in cluster.json("status")["jobs"])
        )
        assert self.touched.read_text() == ""
        assert not self.ran.exists()


@pytest.fixture(scope="module")
def bait(tmp_path_factory):
    return Bait(tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, bait):
    python = [sys.executable, "-c", WATCHED, bait.touched]
    with LocalCluster(tmp_path_factory.mktemp("roles") / "cluster").up(
        "--workers=0", python=python
    ) as cluster:
        yield cluster


def key_of(cluster, role):
    return f"--key={cluster.folder}/keys/{role}.key"


def client_of(cluster, role):
    address = json.loads((cluster.folder / "cluster.json").read_text())["address"]
    return contextlib.closing(Client(address, read_key(cluster.folder / f"keys/{role}.key")))


def refusal(client, question):
    try:
        client.ask(question, typing.Any)
    except ConfigError as error:
        return str(error)
    except FabricError as error:
        raise AssertionError(question) from error
    return None


def with_each_key_set(model, value, seen):
    """For each key of a file's format, however deep, the least mapping in which it has `value`."""
    seen.add(model)
    for name, field in model.model_fields.items():
        container = typing.get_origin(field.annotation)
        inner = typing.get_args(field.annotation)[-1] if container else field.annotation
        yield {name: [value] if container is list else value}
        if isinstance(inner, type) and issubclass(inner, pydantic.BaseModel) and inner not in seen:
            for keys in with_each_key_set(inner, value, seen):
                yield {name: {list: [keys], dict: {"job": keys}}.get(container, keys)}


def merged(lower, upper):
    if not (isinstance(lower, dict) and isinstance(upper, dict)):
        return upper
    return lower | {key: merged(lower.get(key), value) for key, value in upper.items()}


def baits_for(kind, field, bait):
    """Those that the field's type can hold. The cluster drops any other message unread."""
    baits = [bait.code, bait.profile, "bait", bait.source, [bait.code], {"bait": bait.code}]
    baits += [pickle.dumps(bait), values.pack({"algo": bait.code}), {"bait.py": bait.source.encode()}]
    baits += [bait.file, UserController(bait.code, bait.source)]
    decoder = msgspec.msgpack.Decoder(typing.get_type_hints(kind)[field])
    for each in baits:
        with contextlib.suppress(msgspec.ValidationError):
            decoder.decode(msgspec.msgpack.encode(each))
            yield each


def with_each_field_set(message, bait, seen):
    """Copies of a message, each with a bait in one of its fields, however deep."""
    if isinstance(message, list) and message:
        yield from ([each, *message[1:]] for each in with_each_field_set(message[0], bait, seen))
    if not isinstance(message, msgspec.Struct):
        return
    is_new = type(message) not in seen
    seen.add(type(message))
    for field in message.__struct_fields__:
        baits = baits_for(type(message), field, bait) if is_new else []
        for value in (*baits, *with_each_field_set(getattr(message, field), bait, seen)):
            yield replace(message, **{field: value})


def structs_in(kind, found):
    """Every kind of message part that a field of this type can hold."""
    if isinstance(kind, msgspec.inspect.StructType):
        if kind.cls in found:
            return found
        found.add(kind.cls)
    parts = [field.type for field in getattr(kind, "fields", ())]
    parts += [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]
    parts += [getattr(kind, name) for name in ("item_type", "value_type") if hasattr(kind, name)]
    for part in parts:
        structs_in(part, found)
    return found


def sound_requests(written, bait, folder):
    """One of each kind of question and job.

    The operator may ask those of the first list, and those of the second have code.
    """
    topology = load_topology(written)
    flows = write(folder, "flows.csv", "src,dst,size\n0,1,8\n")
    tenant = {"name": "a", "size": 8, "xpus": 2}
    requests = [JobOptions(size=8), JobOptions(flows=flows), JobOptions(job={"jobs": [tenant]})]
    requests += [JobOptions(workload=name, size="2KiB", iters=1) for name in WORKLOADS if name != "llm"]
    requests.append(JobOptions(workload="llm", params={"zero": 1}))
    requests.append(JobOptions(trace=text(folder, "MODEL", layer("100 ALLREDUCE 64"))))
    jobs = [build_job_set(request, topology, str) for request in requests]
    plain = messages.Submit(written, jobs[0], 0, None)
    allowed = [
        replace(plain, drill=("drill", {"ok": True}), deaths=[Death(10**6, 0, "died", [0], 0, {})]),
        *(replace(plain, job_set=job) for job in jobs[1:]),
        messages.Inject({"up": "nic0-sw0"}, None),
        messages.ClearFaults(),
        messages.GetStatus(),
        messages.GetTopology(),
        messages.GetLogs(0),
        messages.GetJob(1, True),
    ]
    programs = [
        FileProgram(bait.file),
        replace(jobs[0].lone_program, file=bait.file),
        FunctionProgram("main", pickle.dumps(bait)),
    ]

    def running(program, job_set=jobs[0]):
        return replace(plain, job_set=job_set.with_programs(lambda _: program))

    steered = merged(written, {"transport": {"congestion": bait.code}})
    with_code = [*map(running, programs), running(FileProgram(bait.file), jobs[2])]
    with_code.append(replace(plain, topology=steered, controller=UserController(bait.code, bait.source)))
    others = [
        running(ScriptProgram(file=bait.file, module="bait")),
        running(PairProgram(Operation.PUT, 8, 1, 0)),
        messages.GetObservation(),
        messages.Cancel(10**6),
        messages.Down(),
    ]
    return allowed, with_code, others


@pytest.mark.slow
def test_no_field_lets_a_lesser_key_open_a_file_or_run_code(cluster, bait, tmp_path):
    with client_of(cluster, "operator") as operator, client_of(cluster, "viewer") as viewer:
        written = operator.ask(messages.GetTopology(), messages.ClusterTopology).written
        allowed, with_code, others = sound_requests(written, bait, tmp_path)
        assert [refusal(operator, each) for each in allowed] == [None] * len(allowed)
        assert all("may not run code" in refusal(operator, each) for each in with_code)

        seen = set()
        questions = [
            each
            for sound in (*allowed, *with_code, *others)
            for each in with_each_field_set(sound, bait, seen)
        ]
        assert seen == structs_in(msgspec.inspect.type_info(messages.Question), set())
        job = replace(allowed[0], drill=None, deaths=[])
        for path in (bait.code, bait.profile):
            for keys in with_each_key_set(TopologyFile, path, set()):
                questions.append(replace(job, topology=merged(written, keys)))
            for keys in with_each_key_set(Expect, path, set()):
                questions.append(replace(job, drill=("drill", keys)))
            for keys in with_each_key_set(FaultEntry, path, set()):
                questions.append(messages.Inject({"degrade": "nic0-sw0", "set": {"loss": 0}} | keys, None))
        for question in questions:
            refusal(operator, question)
            answer = refusal(viewer, question)
            assert answer or type(question).__name__.startswith("Get")
    bait.require_untouched(cluster)


@pytest.mark.slow
def test_no_key_of_a_drill_does_either(cluster, bait, tmp_path):
    """The client opens a drill's files, and sends what is in them."""
    sound = {"topology": "plain", "job": {"size": 8}}
    # Only `expect` travels as it is written, and the other test walks it.
    drills = [
        keys for path in (bait.code, bait.profile) for keys in with_each_key_set(DrillFile, path, {Expect})
    ]
    drills += [{"set": {"profile": bait.profile}}, {"set": {"transport.congestion": bait.code}}]
    refused = []
    for keys in drills:
        drill = write(tmp_path, "drill.yaml", json.dumps(sound | keys))
        if "may not run code" in cluster.call("submit", drill, key_of(cluster, "operator")).error:
            refused.append(keys)
    assert all(keys in refused for keys in (*drills[-2:], {"job": {"program": bait.code}}))
    bait.require_untouched(cluster)


@pytest.mark.parametrize("role", ["operator", "admin"])
def test_a_profiles_path_is_refused_alike_whether_it_exists_or_not(cluster, bait, role):
    with client_of(cluster, role) as client:
        written = client.ask(messages.GetTopology(), messages.ClusterTopology).written
        job = build_job_set(JobOptions(size=8), load_topology(written), str)
        text = {"transport": {"congestion_source": bait.source}}
        answers = {
            refusal(client, messages.Submit(merged(written, text | {"profile": path}), job, 0, None))
            for path in (bait.profile, bait.profile.replace("bait", "gone"))
        }
    (answer,) = answers
    assert "only a bundled profile" in answer
    bait.require_untouched(cluster)


def test_a_key_that_is_added_later_could_not_read_a_file_either(bait):
    with only_bundled_files():
        assert read_bytes(DRILLS / "incast.yaml", 2**20)
        for path in (Path(bait.profile), DRILLS / "programs/elastic.py", DRILLS / "../topologies/plain.yaml"):
            with pytest.raises(ConfigError, match="a cluster opens no file"):
                read_bytes(path, 2**20)


SECRETIVE = """
import helper
async def main(xpu):
    print("using", xpu.params["token"])
    await xpu.barrier()
    if xpu.rank == 0:
        raise ValueError(xpu.params["token"])  # a line of the source
    return xpu.params["token"]
"""


def everything_shown(cluster, role, folder):
    """The bytes of each answer that a key can get, and what the commands make of them."""
    with client_of(cluster, role) as client:
        questions = [messages.GetStatus(), messages.GetTopology(), messages.GetLogs(0)]
        questions += [messages.GetJob(None, True), messages.GetJob(None, False), messages.GetObservation()]
        shown = [repr(client.ask(question, typing.Any)) for question in questions]
    for words in (
        ["export", f"--out={folder}/job.yaml"],
        ["report", f"--out={folder}/job.html"],
        ["diagnose"],
    ):
        shown.append(str(cluster.call(*words, key_of(cluster, role))))
    return "\n".join(shown + [path.read_text() for path in folder.rglob("*") if path.is_file()])


def test_only_the_admin_is_shown_code_or_its_parameters(cluster, tmp_path):
    write(tmp_path, "helper.py", "NOTE = 'in the helper'")
    program = write(tmp_path, "p.py", SECRETIVE)
    assert cluster.call("submit", "--program", program, "--param=token=swordfish").status == 1
    secrets = ("swordfish", "a line of the source", "in the helper")
    assert all(each in everything_shown(cluster, "admin", tmp_path / each) for each in secrets)
    for role in ("viewer", "operator"):
        shown = everything_shown(cluster, role, tmp_path / role)
        assert [each for each in secrets if each in shown] == []
        assert "ValueError" in shown and "exporting it takes the admin key" in shown
        assert (tmp_path / role / "job.html").exists()


def test_the_watch_sees_what_the_admins_code_does(cluster, bait, tmp_path):
    reader = write(tmp_path, "p.py", f"async def main(xpu):\n    exec(open({bait.code!r}).read(), {{}})")
    cluster.do("submit", "--program", reader)
    assert bait.code in bait.touched.read_text() and bait.ran.exists()
    bait.ran.unlink()
    bait.touched.write_text("")


@pytest.mark.slow
def test_an_operator_runs_jobs_under_the_clusters_controller_and_never_sees_it(bring_up, tmp_path):
    source = "import fabriclab\nNOTE = 'swordfish'\nclass Mine(fabriclab.CongestionController): ..."
    controller = write(tmp_path, "mine.py", source)
    cluster = bring_up("--workers=0", f"--set=transport.congestion={controller}")
    controller.write_text(source + "\n# Edited after the cluster came up.")
    job = ["submit", "--size=8", "--algo=ring", key_of(cluster, "operator")]
    assert "swordfish" not in cluster.do(*job) + everything_shown(cluster, "operator", tmp_path / "operator")
    assert "takes the admin key" in cluster.call(*job, f"--out={tmp_path}/run").error
    assert "may not run code" in cluster.call(*job, f"--set=transport.congestion={controller}").error
    cluster.do("export", f"--out={tmp_path}/job.yaml")
    assert (tmp_path / "job.files/code/mine.py").read_text() == source
    assert "congestion: job.files/code/mine.py" in (tmp_path / "job.yaml").read_text()
