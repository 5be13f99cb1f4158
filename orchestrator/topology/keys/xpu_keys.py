"""The section that says what an xPU is, apart from its ports."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator

from fabriclab.core.units import parse_tflops
from fabriclab.orchestrator.files.validation import ABSENT, Model, real, sized


class XpuKeys(Model):
    """What each xPU is. Only jobs that model computing, and their costs, use it."""

    tflops: Annotated[float, BeforeValidator(parse_tflops, json_schema_input_type=float | str)] = ABSENT
    """What one xPU achieves while it computes, and not its peak, such as 500."""
    memory: Annotated[int, sized(1, 2**46)] = ABSENT
    """Such as 80GiB. A model that needs more is warned of."""
    price: Annotated[float, real(0, 1e9)] = ABSENT
    """Of one xPU, in the unit of all costs: 800G FRO links."""
