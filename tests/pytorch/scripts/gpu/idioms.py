"""Runs every check in this folder on two ranks. Each rank writes how they ended to FOLDER/<rank>.json."""

import importlib
import json
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from common import FOLDER, GPU, RANK

torch.cuda.set_device(RANK)
dist.init_process_group("nccl", device_id=GPU)
outcomes = {}
for path in sorted(Path(__file__).parent.glob("check_*.py")):
    for name, check in list(vars(importlib.import_module(path.stem)).items()):
        if name.startswith("check_"):
            try:
                check()
                outcomes[name] = "ok"
            except (Exception, pytest.fail.Exception):
                outcomes[name] = traceback.format_exc()
            (FOLDER / f"{RANK}.json").write_text(json.dumps(outcomes))
dist.destroy_process_group()
