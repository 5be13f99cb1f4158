"""Structured logs on stderr, each line with its device and virtual time."""

from __future__ import annotations

import sys

from fabriclab.core.units import US

_LEVELS = ("info", "debug")


class DeviceLog:
    def __init__(self, verbosity: int) -> None:
        self._levels = _LEVELS[:verbosity]
        if verbosity:
            # Imported only when needed: there may be a thousand workers.
            import structlog

            renderer = structlog.processors.LogfmtRenderer(key_order=["time_us", "device", "level", "event"])
            self._logger = structlog.wrap_logger(
                structlog.WriteLogger(sys.stderr),
                processors=[structlog.processors.add_log_level, renderer],
                wrapper_class=structlog.BoundLogger,
            )

    def write(self, level: str, event: str, device: str, now: int, fields: dict[str, object]) -> None:
        if level in self._levels:
            logger = self._logger.bind(device=device, time_us=now / US)
            getattr(logger, level)(event, **fields)
