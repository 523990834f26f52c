"""Real processes that form a torch.distributed group on loopback, and run functions together."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from datetime import timedelta

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=120)
SLOW_IMPORTS = ["pytest", "truetile.distributed", "functorch.compile", "networkx"]  # made only once


class Ranks:
    def __init__(self, size, folder, backend="gloo"):
        self.size = size
        # An import may start the CUDA driver, which a fork of that process cannot use.
        method = "spawn" if torch.cuda.is_available() else "forkserver"
        context = multiprocessing.get_context(method)
        context.set_forkserver_preload(SLOW_IMPORTS)
        self.processes = [
            ProcessPoolExecutor(1, context, _join, (backend, folder / "store", rank, size))
            for rank in range(size)
        ]

    def run(self, function, *arguments, **keywords):
        """What the function returns on each rank. All ranks draw the same random numbers."""
        calls = [each.submit(_call, function, arguments, keywords) for each in self.processes]
        for call in as_completed(calls):
            call.result()  # the first rank to fail has the cause, and the others only time out
        return [call.result() for call in calls]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        try:
            self.run(dist.destroy_process_group)
        finally:
            for process in self.processes:
                process.shutdown()


def _join(backend, store, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, store.as_uri(), TIMEOUT, size, rank)


def _call(function, arguments, keywords):
    torch.manual_seed(0)
    return function(*arguments, **keywords)
