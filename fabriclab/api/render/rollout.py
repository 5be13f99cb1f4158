"""A firmware rollout in a few lines: how it ended, and what each device runs."""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.api.render.text import row
from fabriclab.core.wording import some
from fabriclab.orchestrator.results.result import Result

_NAMES_SHOWN = 8


def rollout_lines(result: Result) -> Iterator[str]:
    for rollout in result.rollouts:
        yield row("rollout", f"to {rollout.firmware} {rollout.outcome}: {rollout.reason}")
        alike: dict[tuple[str, str | None], list[str]] = {}
        for device in rollout.devices:
            alike.setdefault((device.state, device.firmware), []).append(device.name)
        for (state, firmware), names in alike.items():
            yield row(
                "firmware", f"{some(names, _NAMES_SHOWN)}: {state}, on {firmware or 'no stated version'}"
            )
