"""The cluster commands leave other people's files alone, and say what is wrong with a path."""

import os

import pytest

from fabriclab.orchestrator.cluster import containers
from fabriclab.orchestrator.cluster.state_dir import StateDir
from tests.orchestrator.cluster.driving import Driver
from tests.support import ROOT, write


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def docker_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(containers, "_docker", lambda *words: calls.append(words) or "found")
    return calls


@pytest.mark.parametrize("words", [["down"], ["up", "plain", "--detach"]])
@pytest.mark.parametrize(
    "name", ["compose.yaml", "cluster.json", "cluster.log", "cluster.lock", "keys/admin.key"]
)
def test_a_folder_with_a_strangers_file_is_refused(tmp_path, monkeypatch, docker_calls, words, name):
    (tmp_path / "mine/keys").mkdir(parents=True)
    write(tmp_path / "mine", name, "{}")
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    done = Driver("mine" if name == "compose.yaml" else "./mine").call(*words)
    assert done.status == 2 and name in done.error and contents(tmp_path) == before and not docker_calls


def test_down_leaves_a_folder_that_never_held_a_cluster(tmp_path):
    assert "was not up" in Driver(tmp_path).do("down") and tmp_path.exists()


def test_down_asks_docker_only_for_what_has_our_label(docker_calls):
    Driver(ROOT / "docker").do("down")
    listings = [words for words in docker_calls if "rm" not in words]
    assert len(listings) == 4 and all("--filter=label=fabriclab.cluster" in words for words in listings)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["down", "--cluster=./notes"], "is no folder"),
        (["up", "plain", "--worker-key=notes"], "never overwritten"),
        (["up", "plain", "--worker-key=."], "never overwritten"),
        (["up", "plain", "--ready-file=notes"], "would be removed"),
        (["worker", "--ready-file=notes"], "would be removed"),
        (["worker", "--ready-file=missing/x"], "cannot be written"),
        (["worker", "--host=bad host"], "--host: 'bad host' is no address"),
        (["worker", "--name", os.fsdecode(b"\xff")], "is no worker's name"),
    ],
)
def test_a_bad_path_or_name_is_refused_at_once(tmp_path, monkeypatch, words, message):
    write(tmp_path, "notes", "mine")
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    done = Driver(tmp_path / "cluster").call(*words)
    assert done.status == 2 and message in done.error and contents(tmp_path) == before


def test_the_clusters_own_copy_of_the_worker_key_may_be_there_already(tmp_path):
    state_dir = StateDir(str(tmp_path / "cluster"))
    with state_dir.occupied():
        copy = write(tmp_path, "copy.key", state_dir.key_file("worker").read_text())
    state_dir.require_room_for_worker_key(copy)
