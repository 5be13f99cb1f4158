"""One module for each kind of shape. A new module here is found by itself."""

# TRANSITION
from typing import Any

from fabriclab.model.wiring import Wiring


def build_wiring(shape: Any, document: Any) -> Wiring:
    import importlib

    entries = importlib.import_module("fabriclab.orchestrator.topology.shapes.entries")
    wiring: Wiring = entries.read_shape(shape, document).build_wiring(document)
    return wiring
