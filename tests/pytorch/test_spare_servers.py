import pytest

import fabriclab
from tests.support import servers


@pytest.mark.torch
@pytest.mark.soak
def test_a_script_restarts_on_the_spare_server(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "for _ in range(20):\n"
        "    x = torch.ones(4096)\n"
        "    dist.all_reduce(x)\n"
        "    assert (x == 3).all()\n"
    )
    faults = ["kill=host0,at=15us"]
    result = fabriclab.torchrun(
        servers(6, 2), script, ranks=3, spare_servers=1, max_restarts=1, faults=faults
    )
    assert [rank.device for rank in result.ranks] == ["xpu4", "xpu5", "xpu2"]
