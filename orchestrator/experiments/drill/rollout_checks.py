"""Holds a drill's firmware rollouts against `expect.rollout`."""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.core.wording import some
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.experiments.drill.schema import RolloutExpect
from fabriclab.orchestrator.faults.rollout import DeviceProgress
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.topology.keys.firmware import satisfies
from fabriclab.orchestrator.topology.keys.patterns import match_devices

_NEVER_TOUCHED = (DeviceProgress.UNTOUCHED, DeviceProgress.CURRENT, DeviceProgress.SKIPPED)


def require_known_devices(expect: RolloutExpect, wiring: Wiring, document: Document) -> None:
    for key, patterns in (("firmware", list(expect.firmware)), ("untouched", expect.untouched)):
        if patterns:
            with document.at("expect", "rollout", key):
                _names(patterns, wiring)


def rollout_checks(
    expect: RolloutExpect, outcome: Outcome, wiring: Wiring
) -> Iterator[tuple[str, bool, str, str]]:
    """Each is a name, whether it is met, what came of it, and what was wanted."""
    rollouts = outcome.result.rollouts
    if not rollouts:
        yield "rollout", False, "there was no upgrade", "one"
        return
    if expect.outcome:
        for rollout in rollouts:
            got = f"{rollout.outcome} ({rollout.reason})"
            yield "rollout", rollout.outcome == expect.outcome, got, expect.outcome.value
    versions = outcome.observation.plan.firmware
    for pattern, wanted in expect.firmware.items():
        names = _names([pattern], wiring)
        wrong = [name for name in names if not satisfies(versions.get(name), wanted)]
        got = some([f"{name} runs {versions.get(name, 'no stated version')}" for name in wrong or names])
        yield "firmware", not wrong, got, f"{wanted} on {pattern}"
    if expect.untouched:
        names = _names(expect.untouched, wiring)
        devices = (device for rollout in rollouts for device in rollout.devices if device.name in names)
        touched = [f"{each.name} is {each.state}" for each in devices if each.state not in _NEVER_TOUCHED]
        yield "untouched", not touched, some(touched or names), f"no drain or reboot of {some(names)}"


def _names(patterns: list[str], wiring: Wiring) -> list[str]:
    return [wiring.names[address] for address in sorted(wiring.addresses_of(match_devices(wiring, patterns)))]
