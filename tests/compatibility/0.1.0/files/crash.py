import os


async def main(xpu):
    await xpu.barrier()
    if xpu.rank == 1:
        os._exit(3)
    await xpu.barrier()
