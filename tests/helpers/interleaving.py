"""Two threads on one stream, whose kernels alternate. It runs with launch_hook.cpp preloaded, and
prints the pairs of calls of which either gave other bits than it does alone."""

import ctypes
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import truetile as tt
from gradients import dense_problem, differentiate, packed_problem
from serving import MIXED, attend, paged_problem

Hook = ctypes.CFUNCTYPE(None, ctypes.c_bool)


class Alternation:
    """After the first call has launched `lead` kernels, the two take turns until one has ended."""

    def __init__(self, lead):
        self.waiting_for = [0] * lead
        self.running = {0, 1}
        self.changed = threading.Condition()
        self.own = threading.local()
        self.launches = 0

    def hook(self, launched):
        with self.changed:
            if launched:
                self.launches += 1
                self.waiting_for = self.waiting_for[1:] or [1 - self.own.index]
                self.changed.notify_all()
            else:
                self.changed.wait_for(
                    lambda: len(self.running) == 1 or self.waiting_for[0] == self.own.index
                )

    def run(self, index, call):
        self.own.index = index
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return call()
        finally:
            with self.changed:
                self.running.remove(index)
                self.changed.notify_all()


def calls():
    """Each has more tiles than the GPU has SMs, and so draws them from a counter."""
    dense = dense_problem("cuda", 512, 512, batch=8, heads=(16, 16), dims=(128, 128))
    packed = packed_problem("cuda", [300, 700, 77] * 4, heads=(16, 4))
    paged = paged_problem("cuda", MIXED * 8)
    x = torch.randn(4096, 4096, device="cuda").bfloat16()
    a = tt.quantize(x, "mxfp8")
    return {
        "dense": lambda: differentiate(**dense, causal=True).values(),
        "packed": lambda: differentiate(**packed, deterministic=True).values(),
        "paged": lambda: attend(paged),
        "nvfp4": lambda: tt.quantize(x, "nvfp4").state_dict().values(),
        "product": lambda: [tt.scaled_mm(a, a, fast=True)],
    }


def main():
    by_name = calls()
    alone = {name: list(call()) for name, call in by_name.items()}
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "launch_hook")
    for names, lead in itertools.product(itertools.product(by_name, repeat=2), range(1, 7)):
        alternation = Alternation(lead)
        callback = Hook(alternation.hook)
        hook.value = ctypes.cast(callback, ctypes.c_void_p).value
        torch.cuda._sleep(20_000_000)  # so that all are queued before the first starts
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(alternation.run, (0, 1), map(by_name.get, names)))
        hook.value = None
        assert alternation.launches >= 3
        for name, found in zip(names, results, strict=True):
            if not all(map(torch.equal, found, alone[name])):
                print(name, "is wrong in", names, "after", lead)


if __name__ == "__main__":
    main()
