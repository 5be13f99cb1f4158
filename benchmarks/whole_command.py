"""Runs a command of fabriclab and measures all of its processes."""

import json
import os
import subprocess
import sys
import time
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    wall: float
    cpu: float
    # The largest process at its peak, and the most that the machine's available memory fell by.
    largest: int
    in_all: int
    result: dict


def cost_of(words, name="run"):
    command = [sys.executable, "-m", "fabriclab", name, *words.split(), "--json"]
    start = time.perf_counter()
    free = [psutil.virtual_memory().available]
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        os.set_blocking(process.stdout.fileno(), False)
        output = b""
        while True:
            ended, _, usage = os.wait4(process.pid, os.WNOHANG)
            if ended:
                break
            output += process.stdout.read() or b""
            free.append(psutil.virtual_memory().available)
            time.sleep(0.02)
        wall = time.perf_counter() - start
        result = json.loads(output + process.stdout.read())
    assert result.get("ok", True), words
    return Cost(
        wall=wall,
        cpu=usage.ru_utime + usage.ru_stime,
        largest=usage.ru_maxrss * 1024,
        in_all=free[0] - min(free),
        result=result,
    )
