"""The compose projects, on a real Docker Engine."""

import contextlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import fabriclab
from tests.orchestrator.cluster import stand_in
from tests.orchestrator.cluster.driving import SHAPE, SHAPE_FLAGS, Driver, eventually
from tests.orchestrator.cluster.stand_in import call
from tests.support import ROOT, write

pytestmark = [pytest.mark.docker, pytest.mark.timeout(900)]


CONTROLLER = ROOT / "examples/delay_controller.py"
STEERED = SHAPE | {"transport.congestion": str(CONTROLLER)}


class Project(Driver):
    def __init__(self, folder, config):
        super().__init__(folder)
        self.name = f"fabriclab-test-{os.getpid()}-{folder.name}"
        self.environment = os.environ | {
            "DOCKER_CONFIG": str(config),
            "BASE_IMAGE": stand_in.BASE_IMAGE,
            "COMPOSE_PROJECT_NAME": self.name,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }

    def compose(self, *words):
        return call("docker", "compose", *words, cwd=self.folder, env=self.environment)

    def container(self, service):
        return self.compose("ps", "-aq", service).strip()

    def leftovers(self):
        label = f"label=com.docker.compose.project={self.name}"
        listings = (("ps", "-a"), ("network", "ls"), ("volume", "ls"))
        return [each for words in listings for each in call("docker", *words, "-q", "-f", label).split()]

    @contextlib.contextmanager
    def cleaned_up(self):
        try:
            yield self
        finally:
            self.compose("down", "--volumes", "--timeout=1", "--rmi=all")


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("tools")
    stand_in.require_base_image(scratch)
    stand_in.fetch_wheels(scratch / "wheels")
    return scratch / "wheels", stand_in.docker_config(scratch)


def test_the_manuals_walk_through_the_shipped_project(tools, tmp_path):
    checkout = shutil.copytree(
        ROOT, tmp_path / "checkout", symlinks=True, ignore=shutil.ignore_patterns(".venv", ".git", ".*_cache")
    )
    shutil.copytree(tools[0], checkout / "docker/wheels", dirs_exist_ok=True)
    write(checkout / "docker", "stray.key", "not for the image")
    up, use, down = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/containers.md").read_text())[:3]
    with Project(checkout / "docker", tools[1]).cleaned_up() as project:
        call("sh", "-ec", up, cwd=checkout, env=project.environment)
        containers = json.loads(call("docker", "inspect", *project.compose("ps", "-q").split()))
        assert [each["State"]["Health"]["Status"] for each in containers] == ["healthy"] * 18
        assert {each["Config"]["User"] for each in containers} == {"10001"}
        assert not [
            mount for each in containers for mount in each["Mounts"] if "docker.sock" in mount["Source"]
        ]
        published = [
            port
            for each in containers
            for ports in each["NetworkSettings"]["Ports"].values()
            for port in ports or ()
        ]
        assert [port["HostIp"] for port in published] == ["127.0.0.1"]
        assert (
            call(
                "docker",
                "run",
                "--rm",
                "--user=0",
                f"{project.name}-fabriclab",
                "find",
                "/",
                "-xdev",
                "-name",
                "*.key",
            )
            == ""
        )
        keys = project.compose(
            "exec",
            "-T",
            "sw0",
            "find",
            "/run/fabriclab",
            "/var/lib/fabriclab",
            "-type",
            "f",
            "-printf",
            "%p %m",
        )
        assert keys == "/run/fabriclab/worker.key 600"

        shown = call("sh", "-ec", use, cwd=project.folder, env=project.environment)
        alone = fabriclab.run("upn512", set={"links.loss": 0.01, "links.retry": False})
        assert (
            "every element right" in shown
            and f"digest {alone.digest}" in shown
            and alone.counters.retransmitted
        )
        fetch = (
            "import urllib.request as r; print(r.urlopen('http://orchestrator:7402/metrics').read().decode())"
        )
        assert 'state="done",topology="upn512"} 1.0' in project.compose(
            "exec", "-T", "sw0", "python3", "-c", fetch
        )
        call("sh", "-ec", down, cwd=project.folder, env=project.environment)
        assert project.leftovers() == []


def test_the_monitoring_profile_is_valid_optional_and_on_loopback(tools):
    project = Project(ROOT / "docker", tools[1])
    usual, watched = (
        json.loads(project.compose(*flags, "config", "--format=json"))["services"]
        for flags in ((), ("--profile=monitoring",))
    )
    assert watched.keys() - usual.keys() == {"prometheus", "grafana"}
    for name, needed in (("prometheus", "prometheus.yml"), ("grafana", "dashboards/fabriclab.json")):
        assert [port["host_ip"] for port in watched[name]["ports"]] == ["127.0.0.1"]
        assert Path(watched[name]["volumes"][0]["source"], needed).is_file()


@pytest.fixture(scope="module")
def written_project(tools, tmp_path_factory):
    """Writes projects from an installed wheel. Their images stay, so the second is built from the cache."""
    scratch = tmp_path_factory.mktemp("projects")
    call(sys.executable, "-m", "pip", "--quiet", "install", "--no-deps", "--target", scratch / "wheel", ROOT)
    environment = os.environ | {"PYTHONPATH": str(scratch / "wheel")}

    @contextlib.contextmanager
    def written(name, *flags):
        compose = (sys.executable, "-m", "fabriclab", "compose", *flags, f"--out={name}")
        call(*compose, cwd=scratch, env=environment)
        shutil.copytree(tools[0], scratch / name / "source/docker/wheels")
        project = images.enter_context(Project(scratch / name, tools[1]).cleaned_up())
        try:
            yield project
        finally:
            project.compose("down", "--volumes", "--timeout=1")

    with contextlib.ExitStack() as images:
        yield written


SMALL_SERVERS = {"shape.xpus": 4, "shape.xpus_per_host": 2, "scale_up.planes": 1}


@pytest.mark.parametrize(
    "keys", [pytest.param(SMALL_SERVERS, id="small"), pytest.param({}, id="whole", marks=pytest.mark.soak)]
)
def test_two_servers_come_up_with_a_container_for_each_device(written_project, keys):
    flags = [f"--set={key}={value}" for key, value in keys.items()]
    with written_project(f"servers{len(keys)}", "dgx-h100", *flags) as project:
        project.compose("up", "--detach", "--wait")
        devices = project.devices()
        assert {"xpu3", "nic3", "upnic3", "upsw0"} <= devices.keys()
        assert set(project.compose("ps", "--services").split()) == {*devices, "orchestrator"}
        assert len({device["host"] for device in devices.values()}) == len(devices)
        alone = fabriclab.run("dgx-h100", size="16KiB", set=keys, workers=0)
        shown = project.compose("exec", "-T", "orchestrator", "fabriclab", "submit", "--size=16KiB")
        assert "every element right" in shown and f"digest {alone.digest}" in shown

        call("docker", "kill", project.container("nic3"))
        eventually(lambda: project.devices()["nic3"]["state"] == "dead")
        relayed = project.json("submit", "--size=16KiB")
        assert relayed["ok"] and relayed["counters"]["relayed_bytes"]
        project.do("down", "--purge")
        assert project.leftovers() == []


def test_a_project_from_a_wheel_survives_what_is_done_to_its_containers(written_project, tmp_path):
    flags = (*SHAPE_FLAGS, f"--set=transport.congestion={CONTROLLER}", "--workers=5")
    with written_project("planes", "upn512", *flags) as project:
        project.compose("build")
        project.compose("up", "--detach", "sw0", "xpu1-nic1")
        project.compose("up", "--detach", "--wait")
        healthy = project.json("submit")["digest"]
        with pytest.warns(UserWarning, match="steered nothing"):
            assert healthy == fabriclab.run("upn512", set=STEERED).digest
        # Only an algorithm on the hosts runs the controller.
        steered = project.json("submit", "--algo=ring")["digest"]
        assert steered == fabriclab.run("upn512", set=STEERED, algo="ring").digest

        project.endless_job()
        call("docker", "kill", project.container("sw0"))
        eventually(lambda: project.logged("detected sw0 is dead"))
        project.wait_for_steps()
        call("docker", "start", project.container("sw0"))
        eventually(lambda: project.logged("rerouted over all cables"))
        call("docker", "pause", project.container("sw1"))
        eventually(lambda: project.json("status")["waiting_for"] == ["sw1"])
        eventually(lambda: project.logged("sw1 did not answer for 30 s"))
        project.wait_for_steps()
        call("docker", "unpause", project.container("sw1"))
        eventually(lambda: len(project.logged("rerouted over all cables")) == 2)
        project.do("cancel")
        assert project.json("submit")["digest"] == healthy

        job = {"size": "64KiB", "iters": 600}
        faults = ["kill=sw0,step=2,duration=20us"]
        project.do(
            "submit", *(f"--{key}={value}" for key, value in job.items()), "--fault", *faults, "--detach"
        )
        project.wait_for_steps(20)
        call("docker", "pause", project.container("xpu1-nic1"))
        stalled = eventually(
            lambda: (status := project.json("status"))["waiting_for"] == ["xpu1+nic1"] and status
        )
        assert project.json("status")["time_us"] == stalled["time_us"]
        call("docker", "unpause", project.container("xpu1-nic1"))
        ended = eventually(lambda: project.json("status")["jobs"][-1]["digest"], 300)
        assert ended == fabriclab.run("upn512", set=STEERED, faults=faults, **job).digest

        program = write(
            tmp_path, "p.py", "import socket\nasync def main(xpu):\n    return socket.gethostname()"
        )
        assert len({rank["result"] for rank in project.json("submit", "--program", program)["ranks"]}) == 3
        last = project.endless_job()
        project.do("down")
        assert project.leftovers() == []
        assert project.logged("detected sw0 is dead")
        assert f"repeat job {last} " in project.do("export", f"--out={tmp_path}/last.yaml")
        assert f"job {last}" in project.do("diagnose")
        project.compose("up", "--detach", "--wait")
        project.do("down")
        earlier = Driver(project.folder / "cluster.record.earlier/1")
        assert earlier.logged("detected sw0 is dead") and not project.logged("detected sw0 is dead")
        project.do("down", "--purge")
        assert not list(project.folder.glob("cluster.record*"))
