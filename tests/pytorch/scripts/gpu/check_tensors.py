"""Devices, tensors and random numbers."""

import copy
import io
import threading

import numpy as np
import pytest
import torch
from common import (
    CPU,
    GPU,
    RANK,
    of_each_rank,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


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


def check_a_gradient_is_on_the_gpu_of_its_tensor():
    weight = torch.ones(2, 2, device="cuda:5", requires_grad=True)
    (weight @ weight).sum().backward()
    assert weight.grad.device == torch.device("cuda:5")
