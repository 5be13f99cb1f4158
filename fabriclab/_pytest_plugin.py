"""The `fabric` fixture and marker. pytest loads this in every project, so it imports nothing heavy."""

from __future__ import annotations

import operator
import os
import shlex
import warnings
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from fabriclab.orchestrator.results.result import Result

# Without `seeds`, `races=True` or a `schedule` repeats a test as often as `fabriclab races` does a job.
_SEEDS_FOR_RACES = 20
# The keywords of the marker that are options of a run.
_RUN_OPTIONS = ("races", "schedule")


class FabricFixture:
    """`fabriclab.run` with this test's seed. A fault that never fires fails the test."""

    def __init__(self, seed: int, workers: int | None, options: dict[str, Any]) -> None:
        self.seed = seed
        self._workers = workers
        self._options = options

    def run(self, topology: Any, program: Any = None, **options: Any) -> Result:
        __tracebackhide__ = True
        from fabriclab.api.running import run_quietly

        return _require_faults_fired(run_quietly(topology, program, **self._with_defaults(options)))

    async def run_async(self, topology: Any, program: Any = None, **options: Any) -> Result:
        __tracebackhide__ = True
        from fabriclab.api.running import run_quietly_async

        return _require_faults_fired(
            await run_quietly_async(topology, program, **self._with_defaults(options))
        )

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        return {"seed": self.seed, "workers": self._workers, **self._options, **options}


def _require_faults_fired(result: Result) -> Result:
    __tracebackhide__ = True
    from fabriclab.model.races import SOURCE_WAS_COPIED

    # Any other warning means that the test has checked less than it was meant to.
    changed_sources = [each for each in result.warnings if each.endswith(SOURCE_WAS_COPIED)]
    for text in changed_sources:
        warnings.warn(text, stacklevel=3)
    if others := [each for each in result.warnings if each not in changed_sources]:
        pytest.fail("\n".join(others))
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
    for flag in ("--fabric-workers", "--fabric-seed"):
        if (config.getoption(flag) or 0) < 0:
            raise pytest.UsageError(f"{flag}: expected 0 or more, not {config.getoption(flag)}")
    config.addinivalue_line(
        "markers",
        "fabric(seeds=N, races=False): repeat a test over the seeds 0 to N - 1, or over a list of them; "
        "races=True turns on the race checker and the hostile schedule",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("fabric")
    if marker is None or "fabric" not in metafunc.fixturenames or not (marker.args or marker.kwargs):
        return
    seeds = _seeds_of(marker)
    if not seeds:
        pytest.fail(
            f"{metafunc.definition.nodeid}: write the marker as fabric(seeds=50) or fabric(seeds=[3, 7]), "
            "and add races=True to look for races",
            pytrace=False,
        )
    only = metafunc.config.getoption("fabric_seed")
    metafunc.parametrize("fabric", seeds if only is None else [only], indirect=True, ids="seed{}".format)


def _seeds_of(marker: pytest.Mark) -> list[int]:
    """Empty if the marker is malformed. No seed comes twice, since pytest would then rename its tests."""
    keywords = {name: value for name, value in marker.kwargs.items() if name not in _RUN_OPTIONS}
    if not marker.args and not keywords:
        return list(range(_SEEDS_FOR_RACES if _options_of(marker) else 1))
    try:
        (given,) = (*marker.args, *keywords.values())
        seeds = [*map(operator.index, given if isinstance(given, Iterable) else range(given))]
    except (TypeError, ValueError):
        return []
    is_valid = set(keywords) <= {"seeds"} and all(seed >= 0 for seed in seeds)
    return list(dict.fromkeys(seeds)) if is_valid else []


def _options_of(marker: pytest.Mark | None) -> dict[str, Any]:
    keywords = marker.kwargs if marker else {}
    options = {name: keywords[name] for name in _RUN_OPTIONS if keywords.get(name)}
    if "races" in options:
        options.setdefault("schedule", "hostile")
    return options


@pytest.fixture
def fabric(request: pytest.FixtureRequest) -> FabricFixture:
    """Runs jobs on an emulated fabric: `fabric.run("upn512", main)`, or `await fabric.run_async(...)`."""
    seed = getattr(request, "param", request.config.getoption("fabric_seed") or 0)
    options = _options_of(request.node.get_closest_marker("fabric"))
    made = FabricFixture(seed, request.config.getoption("fabric_workers"), options)
    # Not in the stash, which would keep pytest 6 from loading this plugin, and so from starting.
    request.node._fabriclab_fabric = made
    return made


# The older kind of wrapper, since pytest 7 accepts pluggy 1.0, which has no other.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    outcome = yield
    made = getattr(item, "_fabriclab_fabric", None)
    if made is None or outcome.excinfo:
        return
    report = outcome.get_result()
    add_section = getattr(report.longrepr, "addsection", None)
    if report.failed and add_section:
        if call.excinfo and call.excinfo.typename == "BdbQuit":
            add_section("breakpoint() in a worker", "A worker has no terminal; run the test with 0 workers.")
        add_section("repeat this run with", shlex.join(_repeat_command(item, made)))


def _repeat_command(item: pytest.Item, made: FabricFixture) -> list[str]:
    invocation = item.config.invocation_params
    file = os.path.relpath(getattr(item, "path", None) or item.fspath, invocation.dir)
    command = ["pytest", f"{file}::{item.nodeid.partition('::')[2]}", f"--fabric-seed={made.seed}"]
    # In pytest's own process, the order of a program's sets follows pytest's hash seed.
    if hash_seed := os.environ.get("PYTHONHASHSEED"):
        command.insert(0, f"PYTHONHASHSEED={hash_seed}")
    if made._workers:
        command.append(f"--fabric-workers={made._workers}")
    # Without it, a -m in the project's settings could deselect the test.
    if any(argument.startswith("-m") for argument in map(str, invocation.args)):
        command += ["-m", item.config.getoption("markexpr")]
    return command
