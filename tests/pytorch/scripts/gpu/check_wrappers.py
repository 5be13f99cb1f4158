"""NCCL, and the ways to spread a model over ranks."""

import io

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import (
    CPU,
    FOLDER,
    GPU,
    RANK,
    assert_trained_as_by_one_process,
    batch,
    network,
    of_each_rank,
    train,
)
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
    fully_shard,
)
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def check_backends():
    assert dist.is_nccl_available() and dist.get_backend() == dist.Backend.NCCL
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 8
    for backend in ("nccl", "gloo", "cpu:gloo,cuda:nccl"):
        group = dist.new_group(backend=backend, pg_options=options if backend == "nccl" else None)
        assert dist.get_backend(group) == backend
        dist.barrier(group, device_ids=[RANK])
    store = dist.PrefixStore("own", dist.distributed_c10d._get_default_store())
    ones = torch.ones(1, device=GPU)
    dist.ProcessGroupNCCL(store, RANK, dist.get_world_size(), options).allreduce([ones]).wait()
    assert ones.item() == dist.get_world_size()
    names = [f"from {RANK}"]
    dist.broadcast_object_list(names, src=1, device=GPU)
    assert names == ["from 1"]


def check_ddp():
    with torch.cuda.stream(torch.cuda.Stream()):
        model = DistributedDataParallel(network().to(RANK), device_ids=[RANK], output_device=RANK)
    assert (model.device_ids, model.device) == ([RANK], GPU)
    model.module.register_forward_pre_hook(lambda _, inputs: torch._assert(inputs[0].is_cuda, "not moved"))
    train(model, batch(RANK))
    assert model.module[0].weight.grad.is_cuda
    assert_trained_as_by_one_process(model)


def check_sync_batch_norm():
    torch.manual_seed(0)
    images, weights = torch.randn(2, 5, 3, 2, 2)
    own = slice(0, 2) if RANK == 0 else slice(2, 5)
    alone = nn.BatchNorm2d(3)
    together = nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm2d(3)).cuda()
    whole, part = images.clone().requires_grad_(), images[own].cuda().requires_grad_()
    expected, got = alone(whole), DistributedDataParallel(together, device_ids=[GPU])(part)
    (expected * weights).sum().backward()
    (got * weights[own].cuda()).sum().backward()
    assert_close((got, part.grad), (expected[own], whole.grad[own]))
    assert_close(together.state_dict(), alone.state_dict())


def check_fsdp1():
    for options in (
        {"device_id": torch.cuda.current_device()},
        {"use_orig_params": True, "sync_module_states": True},
    ):
        model = FullyShardedDataParallel(network(), **options)
        train(model, batch(RANK).cuda())
        assert next(model.parameters()).is_cuda
        assert_trained_as_by_one_process(model)
        on_gpu = model.state_dict()
        with model.state_dict_type(model, StateDictType.FULL_STATE_DICT, FullStateDictConfig(True, True)):
            on_host = model.state_dict()
        assert all(each.is_cpu for each in on_host.values())
        assert_close(on_host, on_gpu if RANK == 0 else {})


def check_fsdp2():
    for options in ({}, {"offload_policy": CPUOffloadPolicy()}):
        model = fully_shard(network(), **options)
        assert model[0].weight.device_mesh.device_type == "cuda"
        assert model[0].weight.device == (CPU if options else GPU)
        train(model, batch(RANK).cuda())
        assert_trained_as_by_one_process(model)


def check_distributed_checkpoints():
    model, restored = fully_shard(network().cuda()), fully_shard(network().cuda())
    train(model, batch(RANK).cuda())
    dcp.save(model.state_dict(), checkpoint_id=FOLDER / "state")
    dcp.load(restored.state_dict(), checkpoint_id=FOLDER / "state")
    options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    whole = state_dict.get_model_state_dict(restored, options=options)
    assert all(each.is_cpu for each in whole.values())
    with torch.device("meta"):
        third = fully_shard(network())
    state_dict.set_model_state_dict(third, whole, options=options)
    assert_trained_as_by_one_process(third)


def check_resharding():
    mesh = init_device_mesh("cuda", (2,))
    whole = torch.arange(35.0).view(5, 7)
    rows = distribute_tensor(whole.clone(), mesh, [Shard(0)])
    columns = rows.redistribute(mesh, [Shard(1)]).to_local()
    assert [each.device for each in (columns, rows.full_tensor(), rows + 1)] == [GPU] * 3
    assert_close(columns, whole.chunk(2, dim=1)[RANK])


def check_random_dtensors():
    from torch.distributed.tensor import _random, rand

    mesh = init_device_mesh("cuda", (2,))
    torch.manual_seed(RANK)
    assert torch.equal(*of_each_rank(rand(8, device_mesh=mesh, placements=[Replicate()]).to_local()))
    _random.manual_seed(5, mesh)
    shards = rand(8, device_mesh=mesh, placements=[Shard(0)]).normal_()
    assert not torch.equal(*of_each_rank(shards.to_local()))


def check_a_pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    part = (network()[:2], network()[2:])[RANK].to(GPU)
    schedule = ScheduleGPipe(PipelineStage(part, RANK, 2, GPU), 2, loss_fn=nn.functional.mse_loss)
    losses = []
    if RANK == 0:
        schedule.step(batch(0).cuda())
    else:
        schedule.step(target=batch(1).cuda(), losses=losses)
        assert_close(sum(losses) / 2, nn.functional.mse_loss(network()(batch(0)), batch(1)))


def check_context_parallelism():
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._attention import context_parallel_unshard

    mesh = init_device_mesh("cuda", (2,))
    torch.manual_seed(0)
    whole = torch.randn(1, 2, 16, 8, device=GPU, requires_grad=True)
    expected = nn.functional.scaled_dot_product_attention(whole, whole, whole, is_causal=True)
    expected.square().sum().backward()
    part = whole.detach().clone()
    with context_parallel(mesh, buffers=[part], buffer_seq_dims=[2], no_restore_buffers={part}):
        part.requires_grad_()
        got = nn.functional.scaled_dot_product_attention(part, part, part, is_causal=True)
        got.square().sum().backward()
        assert_close(context_parallel_unshard(mesh, [got, part.grad], [2, 2]), [expected, whole.grad])


def check_what_only_nccl_has():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    values = torch.ones(2, device=GPU)
    with dist._coalescing_manager(device=GPU):
        dist.all_reduce(values)
    assert values.tolist() == [2, 2]
    model = DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[RANK])
    model.register_comm_hook(None, bf16_compress_hook)
    model(torch.tensor([1.001 + RANK])).backward()
    assert model.module.weight.grad.item() == 1.5


def check_splitting_groups():
    for split, total in (([[0, 1]], 3), ([[0], [1]], 1 + RANK)):
        value = torch.tensor([1 + RANK], device=GPU)
        dist.all_reduce(value, group=dist.split_group(split_ranks=split))
        assert value.item() == total


def check_a_sum_of_scaled_inputs():
    value = torch.tensor([1.0 + RANK], device=GPU)
    dist.all_reduce(value, op=dist._make_nccl_premul_sum((0.5, 4.0)[RANK]))
    assert value.item() == 1 * 0.5 + 2 * 4
    model = fully_shard(nn.Linear(1, 2, device=GPU))
    model.set_gradient_divide_factor(8)
    model(torch.ones(1, 1, device=GPU)).sum().backward()
    assert model.weight.grad.to_local().item() == 2 / 8


def check_a_saved_mesh_is_still_of_gpus():
    file = io.BytesIO()
    torch.save(distribute_tensor(torch.ones(2), init_device_mesh("cuda", (2,)), [Shard(0)]), file)
    mesh = torch.load(io.BytesIO(file.getvalue()), map_location=GPU).device_mesh
    assert mesh.device_type == "cuda" and "'cuda'" in repr(mesh)
