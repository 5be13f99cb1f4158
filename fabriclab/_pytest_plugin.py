"""The `fabric` fixture and marker. pytest loads this in every project, so it imports nothing heavy."""

from __future__ import annotations

import os
import shlex
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from fabriclab.orchestrator.run.result import Result

_FABRIC = pytest.StashKey["Fabric"]()


class Fabric:
    """`fabriclab.run` with this test's seed. A fault that never fires fails the test."""

    def __init__(self, seed: int, workers: int | None) -> None:
        self.seed = seed
        self._workers = workers

    def run(self, topology: Any, program: Any = None, **options: Any) -> Result:
        __tracebackhide__ = True
        from fabriclab._api import run_quietly

        return _require_faults_fired(run_quietly(topology, program, **self._with_defaults(options)))

    async def run_async(self, topology: Any, program: Any = None, **options: Any) -> Result:
        __tracebackhide__ = True
        from fabriclab._api import run_quietly_async

        return _require_faults_fired(
            await run_quietly_async(topology, program, **self._with_defaults(options))
        )

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        return {"seed": self.seed, "workers": self._workers, **options}


def _require_faults_fired(result: Result) -> Result:
    __tracebackhide__ = True
    if result.warnings:
        pytest.fail("\n".join(result.warnings))
    return result


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("fabriclab")
    group.addoption(
        "--fabric-workers",
        type=int,
        metavar="N",
        help="run devices in N processes (default 0: in pytest's own)",
    )
    group.addoption("--fabric-seed", type=int, metavar="N", help="run each fabric test once, with this seed")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "fabric(seeds=N): repeat a test over the seeds 0 to N - 1, or over a list of them"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("fabric")
    if marker is None or "fabric" not in metafunc.fixturenames:
        return
    seeds = marker.kwargs.get("seeds", marker.args[0] if marker.args else None)
    if isinstance(seeds, int):
        seeds = range(seeds)
    if set(marker.kwargs) - {"seeds"} or (
        seeds is not None and not (isinstance(seeds, Iterable) and (seeds := list(seeds)))
    ):
        pytest.fail(
            f"{metafunc.definition.nodeid}: write the marker as fabric(seeds=50) or fabric(seeds=[3, 7])",
            pytrace=False,
        )
    if seeds is not None:
        only = metafunc.config.getoption("fabric_seed")
        metafunc.parametrize("fabric", seeds if only is None else [only], indirect=True, ids="seed{}".format)


@pytest.fixture
def fabric(request: pytest.FixtureRequest) -> Fabric:
    """Runs jobs on an emulated fabric: `fabric.run("upn512", main)`, or `await fabric.run_async(...)`."""
    seed = getattr(request, "param", request.config.getoption("fabric_seed") or 0)
    request.node.stash[_FABRIC] = made = Fabric(seed, request.config.getoption("fabric_workers"))
    return made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    made = item.stash.get(_FABRIC, None)
    if made and report.failed and hasattr(report.longrepr, "addsection"):
        file = os.path.relpath(item.path, item.config.invocation_params.dir)
        command = ["pytest", f"{file}::{item.nodeid.partition('::')[2]}", f"--fabric-seed={made.seed}"]
        command += [f"--fabric-workers={made._workers}"] if made._workers else []
        report.longrepr.addsection("repeat this run with", shlex.join(command))  # type: ignore[union-attr]
    return report
