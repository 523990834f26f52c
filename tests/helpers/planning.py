"""Planning calls that never run. It needs no torch, so that it works on the fake GPU too."""

from functools import partial
from itertools import product

import numpy as np

import truetile as tt
from truetile._block_scaled import unchecked
from truetile._formats import Parts, plain_scales_dtype, scales_shape
from truetile.testing import (
    attention,
    eight_bits,
    experts,
    gemm,
    indexer,
    kvcache,
    masks,
    mla,
    paged,
    quantize,
    sparse,
    verify,
)
from truetile.testing.arrays import DTYPES
from truetile.testing.formats import SPECIFICATIONS
from truetile.testing.machine import Machine


def unfilled(shape, format, array_type=np.ndarray, prepared=False):
    """An operand to plan with, whose memory is never touched."""
    if format in DTYPES:
        return array_type(shape, DTYPES[format])
    (rows, k), specification = shape, SPECIFICATIONS[format]
    row_bytes = k // 2 if specification.packed else k
    data = ((rows, row_bytes // 16, 4), np.int32) if prepared else ((rows, row_bytes), np.uint8)
    scales = scales_shape(shape, format, prepared), plain_scales_dtype(format)
    return unchecked(Parts(array_type(*data), array_type(*scales), format, prepared, None))


def kernels_of(plan):
    return {plan.kernel, *plan.helpers}


class Unfilled(Machine):
    def randn(self, shape, dtype, seed):
        return np.zeros(shape, DTYPES[dtype])


def conformance_plans(array_type):
    gpu = Machine("cuda")

    def moved(value):
        if isinstance(value, tt.Mask):
            return tt.Mask(value._parts._make(map(moved, value._parts)))
        if isinstance(value, tt.BlockScaled):
            return unchecked(value._parts._make(map(moved, value._parts)))
        return value.view(array_type) if isinstance(value, np.ndarray) else value

    def arguments_of(case):
        return {name: moved(value) for name, value in case.arguments(Unfilled("cpu")).items()}

    for operation in (attention, masks, paged, eight_bits, mla, sparse, indexer, experts):
        for case in operation.cases(gpu):
            yield partial(case.plan, arguments_of(case))
    for case in kvcache.cases(gpu):
        yield partial(tt.explain, tt.kvcache_attention, **arguments_of(case))
    for case in gemm.cases(gpu):
        a = unfilled((case.m, case.k), case.a, array_type)
        b = unfilled((case.n, case.k), case.b, array_type, case.prepared and "sm90" in gpu.families)
        yield partial(tt.explain, tt.scaled_mm, a, b, fast=case.fast)


def mismatched_kernels(array_type):
    """Those that the catalogue lists and `verify` never plans, or the reverse.

    They are for this process's GPU, whose arrays have the given type.
    """
    gpu = Machine("cuda")
    reached = {"gather", "merge", "merge_backward", *quantize.CONVERSIONS}
    reached |= {kvcache.APPEND_KERNEL, sparse.APPEND_KERNEL}
    for case in quantize.cases(gpu):  # these kernels have no plan
        reached.update(case.kernels(on_gpu=True))
    for case in masks.cases(gpu):
        reached.update(case.builders())
    for explain, family in product(conformance_plans(array_type), gpu.families):
        with tt.config(kernels=verify.FAMILIES[family]):
            for two_cta in gpu.cluster_settings:
                with tt.config(two_cta=two_cta):
                    reached |= kernels_of(explain())
    return sorted(verify.kernels_of(gpu, gpu.families) ^ reached)
