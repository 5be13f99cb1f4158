"""The outside reference for scripts: PyTorch's own torchrun, with gloo on the loopback interface."""

import socket
import subprocess
import sys


def under_gloo(ranks, *script):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    real = [sys.executable, "-m", "torch.distributed.run", *address, f"--nproc-per-node={ranks}", *script]
    done = subprocess.run(["env", "GLOO_SOCKET_IFNAME=lo", *real], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done
