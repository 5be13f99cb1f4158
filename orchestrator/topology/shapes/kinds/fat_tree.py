"""`fat-tree`: a three-tier Clos. A pod has radix / 2 leaves and as many spines, and cores join the pods."""

from __future__ import annotations

import itertools
import math
from typing import Annotated

from pydantic import BeforeValidator

from fabriclab.core.parsing import whole_number
from fabriclab.model.wiring import CableRole, Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.shapes.clos import Clos, ClosKeys, wiring_in_tiers
from fabriclab.orchestrator.topology.shapes.sizes import require_within_limits, wrong_count_error


def _parse_ratio(value: object) -> int:
    """Takes 3 or '3:1'."""
    if isinstance(value, str):
        value = value.replace(" ", "").removesuffix(":1")
    return whole_number(value, 1, 64)


class FatTreeKeys(ClosKeys):
    oversubscription: Annotated[int, BeforeValidator(_parse_ratio, json_schema_input_type=int | str)] = 1
    """fat-tree: a leaf's xPUs for each of its uplinks."""


class FatTree(Clos):
    key = "fat-tree"
    order = 3
    takes = ("radix", "oversubscription", "uplinks")

    entry: FatTreeKeys

    def build_wiring(self, document: Document) -> Wiring:
        entry = self.entry
        if entry.radix and entry.radix % 2:
            raise document.error(("shape", "radix"), f"half of the ports go up; use {entry.radix + 1}")
        uplinks = self._uplinks_per_switch(entry.xpus)
        if uplinks is None:
            raise wrong_count_error(document, "this fat-tree", entry.xpus, fits=self._uplinks_per_switch)
        xpus_per_leaf = uplinks * entry.oversubscription
        leaf_count = entry.xpus // xpus_per_leaf
        tiers = {"leaf": leaf_count, "spine": leaf_count, "core": uplinks * uplinks}
        cables = entry.xpus + 2 * leaf_count * uplinks
        require_within_limits(document, switches=sum(tiers.values()), cables=cables)
        wiring, (leaves, spines, cores) = wiring_in_tiers(entry.xpus, tiers)
        for nic in wiring.nics:
            wiring.add_cable(nic, leaves[nic // xpus_per_leaf])
        for index, port in itertools.product(range(leaf_count), range(uplinks)):
            pod, index_in_pod = divmod(index, uplinks)
            wiring.add_cable(leaves[index], spines[pod * uplinks + port], CableRole.UPLINKS)
            wiring.add_cable(spines[index], cores[index_in_pod * uplinks + port], CableRole.UPLINKS)
        return wiring

    def _uplinks_per_switch(self, xpus: int) -> int | None:
        """Half the radix, or None if no radix gives that many xPUs in two or more full pods."""
        radix = self.entry.radix
        candidates = [radix // 2] if radix else range(1, math.isqrt(xpus) + 1)
        for uplinks in candidates:
            pods, rest = divmod(xpus, uplinks * uplinks * self.entry.oversubscription)
            # A core has one port for each pod.
            if not rest and 2 <= pods <= 2 * uplinks:
                return uplinks
        return None
