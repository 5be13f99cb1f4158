import contextlib

import pytest

from tests.orchestrator.cluster.driving import LocalCluster, eventually


@pytest.fixture
def bring_up(tmp_path):
    """Starts a cluster of three xPUs on two planes, and ends all its processes afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(
            LocalCluster(tmp_path / "cluster").up(*flags, **options)
        )


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("shared") / "cluster").up() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared):
    """One for all tests of a file, handed to each with no job and no fault."""
    yield shared
    shared.call("cancel")
    shared.call("fault", "--clear")
    eventually(lambda: all(device["pid"] for device in shared.devices().values()))
