"""A script's own operators, and the kernels that are refused."""

import sys

import pytest
import torch
from common import FOLDER, GPU, RANK, network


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
    # Later checks must not find them, since PyTorch would take this Triton for the real one.
    sys.path.remove(str(site))
    for name in ("triton", "triton.runtime", "triton.runtime.jit"):
        del sys.modules[name]
