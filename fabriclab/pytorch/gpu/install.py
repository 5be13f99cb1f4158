"""Puts all of `--as-gpu` in place, in this process only."""

from __future__ import annotations

import os

import torch

from fabriclab.nodes.script.messages import Gpus
from fabriclab.pytorch.gpu import devices
from fabriclab.pytorch.gpu.attention import provide_attention
from fabriclab.pytorch.gpu.cuda import provide_accelerator, provide_cuda
from fabriclab.pytorch.gpu.generators import provide_generators
from fabriclab.pytorch.gpu.groups import provide_nccl
from fabriclab.pytorch.gpu.imports import watch_imports
from fabriclab.pytorch.gpu.kernels import refuse_kernels
from fabriclab.pytorch.gpu.meshes import provide_meshes
from fabriclab.pytorch.gpu.mode import follow_tensors
from fabriclab.pytorch.gpu.properties import provide_properties
from fabriclab.pytorch.gpu.training import provide_training
from fabriclab.pytorch.gpu.wrappers import provide_wrappers


def as_gpu(gpus: Gpus) -> None:
    # CUDA reads this variable once, so after the question any real GPUs stay hidden.
    torch.cuda.is_available()
    del os.environ["CUDA_VISIBLE_DEVICES"]
    devices.create(gpus.count)
    watch_imports()
    provide_cuda()
    provide_properties(gpus)
    provide_generators()
    provide_accelerator()
    provide_training()
    provide_attention()
    provide_nccl()
    provide_meshes()
    provide_wrappers()
    refuse_kernels()
    follow_tensors()
