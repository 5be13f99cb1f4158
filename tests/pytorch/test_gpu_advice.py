"""Which failures are put down to the want of a GPU. This needs no PyTorch."""

import sys

import pytest

from fabriclab.pytorch.gpu.advice import advice_for
from tests.support import write


@pytest.mark.parametrize(
    ("error", "source", "is_advised"),
    [
        (AssertionError("Torch not compiled with CUDA enabled"), "", True),
        (SystemExit(1), "count = torch.cuda.device_count()", True),
        (ZeroDivisionError(), "count = torch.cuda.device_count()", True),
        (AttributeError("'NoneType' object has no attribute 'type'"), "torch.accelerator", True),
        (SystemExit(1), "count = 0", False),
        (KeyError("rate"), "count = torch.cuda.device_count()", False),
    ],
)
def test_the_flag_is_suggested_where_it_may_help(tmp_path, monkeypatch, error, source, is_advised):
    script = write(tmp_path, "train.py", source)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    assert ("add --as-gpu" in (advice_for(error, "", as_gpu=False) or "")) == is_advised


def test_with_the_flag_a_missing_package_of_kernels_is_named():
    advice = advice_for(ModuleNotFoundError(name="flash_attn"), "", as_gpu=True)
    assert "flash_attn needs a real GPU" in advice
    assert advice_for(ModuleNotFoundError(name="pandas"), "", as_gpu=True) is None
