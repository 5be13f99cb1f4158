"""What scripts for GPUs do, on two ranks. Each rank writes how each check ended to FOLDER/<rank>.json."""

import copy
import io
import json
import os
import sys
import threading
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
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
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

FOLDER = Path(sys.argv[1])
RANK = int(os.environ["LOCAL_RANK"])
GPU = torch.device("cuda", RANK)
CPU = torch.device("cpu")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def batch(rank):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(rank))


def train(model, inputs, **options):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1, **options)
    for _ in range(2):
        optimiser.zero_grad()
        model(inputs).square().mean().backward()
        optimiser.step()
    return optimiser


def assert_trained_as_by_one_process(model):
    alone = network()
    train(alone, torch.cat([batch(0), batch(1)]))
    assert_close(model(batch(0).cuda()), alone(batch(0)))


def of_each_rank(tensor):
    parts = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(parts, tensor)
    return parts


def check_every_name_of_a_device():
    host = torch.ones(2)
    for name in ("cuda", f"cuda:{RANK}", GPU, RANK, torch.device(RANK), torch.device("cuda")):
        with torch.device(name):
            made = [torch.ones(2), nn.Linear(1, 2).bias]
        made += [host.to(name), host.to(device=name, dtype=torch.half), host.to(name, torch.half, True)]
        made += [host.cuda(name), torch.ones(2, device=name), torch.tensor([1.0], device=name)]
        made += [torch.ones_like(host, device=name), host.new_ones(2, device=name)]
        made += [torch.as_tensor(np.ones(2), device=name), torch.as_tensor(host, device=name)]
        made += [nn.Linear(1, 2).to(name).bias, nn.Linear(1, 2).cuda(name).bias]
        made += [nn.Linear(1, 2, device=name).bias, nn.Linear(1, 2, device="meta").to_empty(device=name).bias]
        found = [each.device for each in made]
        assert found == [GPU] * len(made), (name, found)
    assert host.device == CPU
    torch.set_default_device("cuda")
    try:
        assert torch.ones(1).device == torch.get_default_device() == GPU
        assert torch.ones(1, device="cpu").device == CPU
    finally:
        torch.set_default_device(None)


def check_old_tensor_types():
    made = torch.cuda.FloatTensor([1, 2])
    assert (made.type(), made.tolist()) == ("torch.cuda.FloatTensor", [1, 2])
    assert isinstance(made, torch.cuda.FloatTensor) and not isinstance(made.cpu(), torch.cuda.FloatTensor)
    assert torch.ones(1).type(torch.cuda.LongTensor).type() == "torch.cuda.LongTensor"
    assert torch.ones(1).type_as(made).is_cuda and made.type(torch.FloatTensor).is_cpu


def check_results_are_where_their_inputs_are():
    layer = nn.Linear(2, 2).cuda()
    result = layer(torch.ones(2, device=GPU))
    result.sum().backward()
    for each in (result, result[:1], layer.weight.grad, copy.deepcopy(layer).bias, result.max(0).values):
        assert (each.is_cuda, each.is_cpu, each.get_device()) == (True, False, RANK)
    for each in (
        result.cpu() + 1,
        torch.from_numpy(np.ones(2)),
        torch.ones(2).copy_(result),
        layer.cpu().bias,
    ):
        assert (each.is_cuda, each.device) == (False, CPU)
    assert result.to("meta").device.type == "meta"
    assert torch.eye(2).to_sparse().cuda().is_cuda
    assert torch.vmap(torch.sin)(result).is_cuda


def check_only_a_move_copies():
    host = torch.zeros(2)
    on_gpu = host.cuda()
    saved = on_gpu.cpu()
    on_gpu += 1
    assert host.tolist() == saved.tolist() == [0, 0]
    assert on_gpu.cuda() is on_gpu and on_gpu.to(GPU) is on_gpu and host.cpu() is host
    array = np.zeros(2)
    torch.as_tensor(array, device="cuda").add_(1)
    assert not array.any()


def check_the_server_has_eight_gpus():
    assert torch.cuda.is_available() and torch.cuda.device_count() == torch.accelerator.device_count() == 8
    for use in (torch.cuda.set_device, torch.ones(1).to, torch.cuda.get_device_name, nn.Linear(1, 1).to):
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            use(8)
    with torch.cuda.device(7):
        assert torch.ones(1).cuda().device.index == torch.accelerator.current_device_index() == 7
    assert torch.cuda.current_device() == RANK


def check_properties():
    assert torch.cuda.get_device_properties(GPU).total_memory == 40 * 2**30
    assert torch.cuda.mem_get_info()[1] == 40 * 2**30
    torch.cuda.reset_peak_memory_stats()
    assert torch.accelerator.max_memory_allocated() == torch.cuda.memory_stats()["num_ooms"] == 0
    assert torch.cuda.is_bf16_supported() and torch.cuda.get_device_capability() >= (8, 0)
    assert torch.version.cuda and torch.backends.cudnn.is_available() and torch.cuda.nccl.version() > (2, 10)
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.get_device_module() is torch.get_device_module(GPU) is torch.cuda
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.matmul.allow_tf32 = False


def check_loading():
    file = io.BytesIO()
    torch.save(torch.ones(2, device=GPU), file)
    for where, expected in ((GPU, GPU), ("cuda", GPU), ("cpu", CPU), (lambda data, _: data.cuda(RANK), GPU)):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=where)
        assert (loaded.device, loaded.tolist()) == (expected, [1, 1])


def check_threads_and_backward_passes_see_gpus():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.ones(1, device=GPU).device))
    thread.start()
    thread.join()
    weight = torch.ones(2, device=GPU, requires_grad=True)
    weight.register_hook(lambda gradient: seen.append(gradient.device))
    for is_reentrant in (True, False):
        result = checkpoint(
            lambda x: x * torch.full([2], 3.0, device="cuda"), weight, use_reentrant=is_reentrant
        )
        result.sum().backward()
    assert seen == [GPU] * 3 and weight.grad.tolist() == [6, 6]


def check_random_numbers():
    torch.manual_seed(3)
    expected = torch.rand(4)
    generator = torch.Generator(device="cuda").manual_seed(3)
    assert generator.device == GPU and isinstance(torch.default_generator, torch.Generator)
    assert_close(torch.rand(4, device=GPU, generator=generator), expected)
    torch.manual_seed(3)
    torch.cuda.manual_seed_all(3)
    assert_close(torch.cat([torch.rand(2), torch.rand(2, device=GPU)]), expected)
    state = torch.cuda.get_rng_state()
    with torch.random.fork_rng(devices=[RANK]):
        first = torch.rand(2, device=GPU)
    assert_close(torch.rand(2, device=GPU), first)
    torch.cuda.set_rng_state(state)
    assert_close(torch.rand(2, device=GPU), first)


def check_a_gpu_that_is_seeded_apart():
    torch.manual_seed(3)
    torch.cuda.manual_seed(10 + RANK)
    assert not torch.equal(*of_each_rank(torch.rand(4, device=GPU)))
    assert torch.equal(*of_each_rank(torch.rand(4).cuda()))
    weight = torch.ones(64, device=GPU, requires_grad=True)
    dropped = checkpoint(nn.Dropout(), weight, use_reentrant=False)
    dropped.sum().backward()
    assert_close(weight.grad, dropped)


def check_autocast():
    layer = nn.Linear(2, 2).cuda()
    inputs = torch.ones(1, 2, device=GPU)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        old_style = torch.cuda.amp.autocast()
    for context, dtype in (
        (torch.autocast("cuda"), torch.half),
        (old_style, torch.half),
        (torch.amp.autocast(device_type=inputs.device.type, dtype=torch.bfloat16), torch.bfloat16),
    ):
        with context:
            assert layer(inputs).dtype == torch.get_autocast_dtype("cuda") == dtype
            assert torch.is_autocast_enabled()
            with torch.autocast("cuda", enabled=False):
                assert layer(inputs).dtype == torch.float


def check_a_scaler_skips_a_step_that_overflows():
    weight = nn.Parameter(torch.ones(1, device=GPU))
    optimiser = torch.optim.SGD([weight], lr=0.25)
    scaler = torch.amp.GradScaler("cuda", init_scale=8)
    for factor in (float("inf"), 1):
        optimiser.zero_grad()
        scaler.scale(weight * factor).backward()
        scaler.step(optimiser)
        scaler.update()
    assert (weight.item(), scaler.get_scale()) == (0.75, 4)


def check_optimisers():
    plain = network()
    train(plain, batch(0))
    for option in ("fused", "foreach", "capturable"):
        model = network().cuda()
        optimiser = train(model, batch(0).cuda(), **{option: True})
        optimiser.load_state_dict(optimiser.state_dict())
        assert_close(model[0].weight, plain[0].weight)
        assert optimiser.state[model[0].weight]["exp_avg"].is_cuda


def check_pinned_memory_and_workers():
    assert torch.ones(1).pin_memory().is_pinned() and torch.ones(1, pin_memory=True).is_pinned()
    assert not torch.ones(1).is_pinned()
    loader = DataLoader(TensorDataset(torch.arange(4)), batch_size=2, num_workers=1, pin_memory=True)
    batches = [each for (each,) in loader]
    assert all(each.is_pinned() and each.is_cpu for each in batches)
    assert torch.cat([each.cuda(non_blocking=True) for each in batches]).tolist() == [0, 1, 2, 3]


def check_attention_kernels():
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    query = torch.randn(1, 2, 8, 16, device=GPU, requires_grad=True)
    expected = nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True)
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            got = nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True)
        assert_close(got, expected)
    mask = create_block_mask(lambda _, __, row, column: row >= column, None, None, 8, 8, device="cuda")
    got = torch.compile(flex_attention)(query, query, query, block_mask=mask)
    assert_close(got, expected)
    assert_close(torch.autograd.grad(got.sum(), query), torch.autograd.grad(expected.sum(), query))


def check_compiling():
    model = torch.compile(network().cuda(), mode="reduce-overhead", fullgraph=True)
    assert next(iter(model.state_dict())) == "_orig_mod.0.weight"
    assert_close(model(batch(0).cuda()), network()(batch(0)))
    model._orig_mod.compile()
    assert model(batch(0).cuda()).is_cuda
    assert torch.compile(dynamic=True)(lambda: torch.ones(1, device="cuda"))().is_cuda
    assert torch.jit.script(nn.Linear(4, 1)).cuda()(batch(0).cuda()).shape == (6, 1)


def check_profilers():
    activities = [torch.profiler.ProfilerActivity.CUDA]
    torch.cuda.cudart().cudaProfilerStart()
    with torch.profiler.profile(activities=activities) as profile, torch.cuda.nvtx.range("product"):
        torch.ones(2, 2, device=GPU) @ torch.ones(2, 2, device=GPU)
    torch.cuda.profiler.stop()
    assert "aten::mm" in profile.key_averages().table(sort_by="cuda_time_total")


def check_streams_and_events():
    start, end = torch.cuda.Event(enable_timing=True), torch.Event(device="cuda", enable_timing=True)
    side = torch.cuda.Stream(device=GPU)
    values = torch.ones(1024, device=GPU)
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.accelerator.current_stream() == side
        dist.all_reduce(values)
        doubled = 2 * values
    values.record_stream(side)
    torch.cuda.current_stream().wait_stream(side)
    end.record()
    torch.cuda.synchronize()
    assert doubled.is_cuda and (doubled == 4).all() and 0.001 < start.elapsed_time(end) < 1
    assert side.device == GPU


def check_backends():
    assert dist.is_nccl_available() and dist.get_backend() == dist.Backend.NCCL
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 8
    for backend in ("nccl", "gloo", "cpu:gloo,cuda:nccl"):
        group = dist.new_group(backend=backend, pg_options=options if backend == "nccl" else None)
        assert dist.get_backend(group) == backend
        dist.barrier(group, device_ids=[RANK])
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


def check_custom_code_in_python():
    @torch.library.custom_op("mine::next", mutates_args=())
    def following(x: torch.Tensor) -> torch.Tensor:
        return x + torch.ones(1, device="cuda")

    class InFloat(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float)
        def forward(context, x):
            return x @ x

    halves = torch.ones(2, 2, device=GPU, dtype=torch.half)
    assert following(halves[0]).tolist() == [2, 2]
    assert torch.mm(halves, halves, out_dtype=torch.float).dtype == torch.float
    with torch.autocast("cuda"):
        assert InFloat.apply(halves).dtype == torch.float


def check_kernels_are_refused_by_name():
    from torch.utils import cpp_extension

    @torch.library.custom_op("mine::twice", mutates_args=(), device_types="cuda")
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    for name, use in {
        "mine::twice": lambda: twice(torch.ones(1, device=GPU)),
        "extension fast": lambda: cpp_extension.load("fast", ["fast.cpp", "fast.cu"]),
        "extension inline": lambda: cpp_extension.load_inline("inline", "", cuda_sources="__global__"),
        "CUDAGraph": torch.cuda.CUDAGraph,
        "make_graphed_callables": lambda: torch.cuda.make_graphed_callables(network(), ()),
    }.items():
        with pytest.raises(NotImplementedError, match=f"{name}.* needs a real GPU.*; "):
            use()


def check_installed_kernel_packages_are_refused():
    # These stand for the packages, which need a GPU to install.
    site = FOLDER / f"site{RANK}"
    (site / "triton/runtime").mkdir(parents=True)
    (site / "triton/runtime/jit.py").write_text("class JITFunction:\n    fn = print\n")
    (site / "flash_attn.py").touch()
    sys.path.append(str(site))
    from triton.runtime.jit import JITFunction

    with pytest.raises(NotImplementedError, match="Triton kernel print needs a real GPU"):
        JITFunction().run()
    with pytest.raises(ImportError, match=r"flash_attn needs a real GPU.*scaled_dot_product_attention"):
        import flash_attn  # noqa: F401


torch.cuda.set_device(RANK)
dist.init_process_group("nccl", device_id=GPU)
outcomes = {}
for name, check in list(globals().items()):
    if name.startswith("check_"):
        try:
            check()
            outcomes[name] = "ok"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        (FOLDER / f"{RANK}.json").write_text(json.dumps(outcomes))
dist.destroy_process_group()
