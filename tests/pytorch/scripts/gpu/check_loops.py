"""The tools of a training loop."""

import warnings

import torch
import torch.distributed as dist
from common import GPU, batch, network, train
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset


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


def check_operators_that_take_more_types_on_a_gpu():
    counts = torch.histc(torch.tensor([0, 3, 3], device=GPU), bins=4, min=0, max=4)
    assert (counts.tolist(), counts.dtype, counts.device) == ([1, 0, 0, 2], torch.long, GPU)
    layer, sequence = nn.LSTM(4, 4).cuda(), batch(0)[:, None].cuda()
    with torch.autocast("cuda", torch.bfloat16):
        got, _ = layer(sequence)
    assert_close(got.float(), layer(sequence)[0], atol=0.02, rtol=0)


def check_a_causal_bias():
    from torch.nn.attention.bias import causal_lower_right

    keys = torch.randn(1, 1, 4, 8, device=GPU)
    attend = nn.functional.scaled_dot_product_attention
    got = attend(keys[:, :, 2:], keys, keys, causal_lower_right(2, 4))
    assert_close(got, attend(keys, keys, keys, is_causal=True)[:, :, 2:])


def check_spinning_takes_its_cycles():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.stream(torch.cuda.Stream()):
        start.record()
        # The rate is in kHz, so these are the cycles of a millisecond.
        torch.cuda._sleep(torch.cuda.get_device_properties().clock_rate)
        end.record()
    assert abs(start.elapsed_time(end) - 1) < 0.001
