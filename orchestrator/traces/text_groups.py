"""The ranks of a text workload, and the group on which each of its collectives runs."""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import NamedTuple

from fabriclab.core.parsing import whole_number
from fabriclab.core.wording import count
from fabriclab.model.trace import Communicator
from fabriclab.orchestrator.files.words import ImportFile
from fabriclab.orchestrator.traces.groups import groups_along, network_dims
from fabriclab.orchestrator.traces.reading import Reading
from fabriclab.orchestrator.traces.text_file import Layer, Policy, Stage, TextWorkload

# Ranks lie in Megatron's order: tensor parallelism innermost, then the experts, their replicas, the stages.
_DENSE_AXES = {"tp": 0, "dp": 1, "pp": 2}
_EXPERT_AXES = {"ep": 1, "dp_ep": 2}


class _Layout(NamedTuple):
    """The same ranks as two grids, each by the sizes of its axes."""

    dense: list[int]
    experts: list[int]


class TextGroups:
    def __init__(self, source: ImportFile, workload: TextWorkload, reading: Reading) -> None:
        self._source = source
        self._workload = workload
        self._reading = reading
        self.ranks = reading.given.ranks
        if written := workload.counts.get("all_gpus"):
            self.ranks = reading.ranks_for(written, str(source.path), can_scale=True)
        self.communicators: list[Communicator] = []
        self._indexes: dict[str, int] = {}
        self._has_layout = workload.policy.is_transformer or bool(workload.counts.keys() & {"tp", "ep", "pp"})
        self.stages = self._layout.dense[_DENSE_AXES["pp"]] if self._has_layout else 1

    def communicator_of(self, layer: Layer, stage: Stage) -> int:
        return self.communicator_named(layer.work[stage].group or self._usual_group(layer, stage))

    def communicator_named(self, name: str) -> int:
        if name not in self._indexes:
            self._indexes[name] = len(self.communicators)
            self.communicators.append(Communicator(name, self._groups_named(name)))
        return self._indexes[name]

    def _usual_group(self, layer: Layer, stage: Stage) -> str:
        """Weight gradients go to the data-parallel group, and all else to the model-parallel one."""
        policy = layer.policy
        is_data = stage is Stage.WEIGHT_GRADIENT
        if self._has_layout:
            return "dp" if is_data else "tp"
        if policy in (Policy.DATA_MODEL, Policy.MODEL_DATA):
            is_first = is_data == (policy is Policy.MODEL_DATA)
            return "first dimension" if is_first else "other dimensions"
        is_embedding = policy.is_dlrm and layer is self._workload.layers[0]
        has_group = is_data != (policy in (Policy.MODEL, Policy.INFERENCE))
        if not (has_group or is_embedding):
            what = (
                f"{stage.value} collectives, for which {policy} has no group, so that they run on all ranks"
            )
            self._reading.tally(what, layer.place)
        return "data" if is_data else "model"

    def _groups_named(self, name: str) -> list[list[int]]:
        if name in _DENSE_AXES:
            return groups_along(self._layout.dense, [_DENSE_AXES[name]])
        if name in _EXPERT_AXES:
            return groups_along(self._layout.experts, [_EXPERT_AXES[name]])
        if name == "first dimension":
            return groups_along(self._dims, [0])
        if name == "other dimensions":
            return groups_along(self._dims, range(1, len(self._dims)))
        return [list(range(self.ranks))]

    @cached_property
    def _dims(self) -> list[int]:
        return network_dims(self._reading, self.ranks)

    @cached_property
    def _layout(self) -> _Layout:
        """Axes that do not fit a number of ranks that was asked for shrink."""
        reading = self._reading
        given = reading.given
        counts = self._workload.counts
        if self._workload.policy.is_transformer and "tp" not in counts and not given.has_param("tp"):
            raise self._source.error(
                self._workload.header_line,
                f"model_parallel_NPU_group: is missing; add it, or give {reading.as_params(tp=self.ranks)}",
            )
        sizes: dict[str, int] = {}
        if self._are_experts_folded:
            self._fit("tp", sizes)
            self._fit("pp", sizes)
            # The experts' groups have to fit only beside the stages.
            ep = self._fit("ep", {"pp": sizes["pp"]})
            below_the_experts = 1
            reading.warnings.append(
                "its ep does not divide its dp, so each expert group is taken to be neighbouring ranks, "
                "across the tp groups"
            )
        else:
            below_the_experts = self._fit("tp", sizes)
            ep = self._fit("ep", sizes)
            self._fit("pp", sizes)
        tp = sizes["tp"]
        pp = sizes["pp"]
        dp = self.ranks // (tp * pp)
        dp_ep = self.ranks // (below_the_experts * ep * pp)
        reading.notes.append(f"tp {tp}, dp {dp}, pp {pp}; ep {ep}, dp_ep {dp_ep}")
        return _Layout(dense=[tp, dp, pp], experts=[below_the_experts, ep, dp_ep, pp])

    @property
    def _are_experts_folded(self) -> bool:
        """AICB's inference workloads spread the experts over the tp ranks too, as in tp 8 and ep 32 on 32."""
        counts = self._workload.counts
        if "all_gpus" not in counts:
            return False
        tp, ep, pp = (counts.get(key, 1) for key in ("tp", "ep", "pp"))
        ranks = counts["all_gpus"]
        return ranks % (tp * ep * pp) != 0 and ranks % (tp * pp) == 0 and ranks % (ep * pp) == 0

    def _fit(self, key: str, sizes: dict[str, int]) -> int:
        """Adds this axis to those that already divide the ranks, and gives its size."""
        given = self._reading.given
        counts = self._workload.counts
        left = self.ranks // math.prod(sizes.values())
        written = counts.get(key, 1)
        may_shrink = given.has_option("ranks") and self.ranks != counts.get("all_gpus")
        usual = math.gcd(written, left) if may_shrink else written
        size = given.param(key, partial(whole_number, least=1, most=max(left, usual)), usual)
        sizes[key] = size
        if left % size:
            raise self._does_not_divide(sizes)
        if size != written:
            self._reading.changes.append(f"{key} {size} for {written}")
        return size

    def _does_not_divide(self, sizes: dict[str, int]) -> Exception:
        reading = self._reading
        product = math.prod(sizes.values())
        layout = " x ".join(f"{key} {size}" for key, size in sizes.items())
        problem = f"{layout} does not divide {count(self.ranks, 'rank')}"
        if any(map(reading.given.has_param, sizes)):
            return reading.given.error("params", f"{problem}; choose sizes that do")
        remedy = f"give it a multiple of {product} xPUs, or scale it with "
        remedy += reading.as_option("ranks", self.ranks)
        if self.ranks == self._workload.counts.get("all_gpus"):
            remedy = "mend all_gpus: or those sizes"
        return self._source.error(self._workload.header_line, f"{problem}; {remedy}")
