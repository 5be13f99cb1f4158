"""SyncBatchNorm, whose kernels PyTorch has only for GPUs. It makes the same two collectives as they do."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.nn import SyncBatchNorm
from torch.nn.parallel import DistributedDataParallel

from fabriclab.pytorch.gpu.views import giving


def provide_sync_batch_norm() -> None:
    forward_alone = SyncBatchNorm.forward

    def forward(layer: Any, input: Any) -> Any:
        if layer.training and dist.is_initialized() and dist.get_world_size(layer.process_group) > 1:
            return _forward_together(layer, input)
        return forward_alone(layer, input)

    SyncBatchNorm.forward = forward
    # All that this method does is to refuse the layer on a CPU.
    DistributedDataParallel._passing_sync_batchnorm_handle = giving(None)


def _forward_together(layer: Any, batch: Any) -> Any:
    layer._check_input_dim(batch)
    # With a row for each channel, the statistics are those of rows.
    by_channel = batch.transpose(0, 1)
    rows = by_channel.flatten(1).to(torch.promote_types(batch.dtype, torch.float32))
    with torch.no_grad():
        mean, variance, count = _statistics(rows, layer.process_group)
        if layer.track_running_stats:
            layer.num_batches_tracked += 1
            weight = 1 / layer.num_batches_tracked.item() if layer.momentum is None else layer.momentum
            unbiased = variance * count / (count - 1)
            layer.running_mean.lerp_(mean.flatten().to(layer.running_mean.dtype), weight)
            layer.running_var.lerp_(unbiased.flatten().to(layer.running_var.dtype), weight)
    rows = _Normalise.apply(rows, mean, (variance + layer.eps).rsqrt(), count, layer.process_group)
    if layer.weight is not None:
        rows = rows * layer.weight[:, None]
    if layer.bias is not None:
        rows = rows + layer.bias[:, None]
    return rows.reshape(by_channel.shape).transpose(0, 1).to(batch.dtype).contiguous()


def _statistics(rows: Any, group: Any) -> tuple[Any, Any, Any]:
    """The mean and variance of each row, as columns, and the length of a row, all over the whole group."""
    channels, length = rows.shape
    # A rank's batch may be empty.
    own_mean = rows.sum(1) / max(length, 1)
    own_squares = (rows - own_mean[:, None]).square().sum(1)
    own = torch.cat([own_mean, own_squares, rows.new_full([1], length)])
    gathered = own.new_empty(dist.get_world_size(group), len(own))
    dist.all_gather(list(gathered), own, group)
    means, squares, counts = gathered.split([channels, channels, 1], dim=1)
    count = counts.sum()
    mean = (means * counts).sum(0) / count
    variance = (squares + counts * (means - mean).square()).sum(0) / count
    return mean[:, None], variance[:, None], count


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Any, mean: Any, scale: Any, count: Any, group: Any) -> Any:
        normal = (rows - mean) * scale
        context.save_for_backward(normal, scale, count)
        context.group = group
        return normal.clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        """Every rank's rows have moved the mean and the variance, so the gradient depends on them all."""
        normal, scale, count = context.saved_tensors
        sums = torch.stack([gradient.sum(1, keepdim=True), (gradient * normal).sum(1, keepdim=True)])
        dist.all_reduce(sums, group=context.group)
        through_mean, through_variance = sums / count
        return (gradient - through_mean - normal * through_variance) * scale, None, None, None, None
