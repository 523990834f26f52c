"""Small programs for Blackwell whose layouts and descriptors Triton chooses, not truetile.

Each computes one tile of `a @ b.T` or of attention. All matrices are contiguous.
"""

import triton
import triton.language as tl


@triton.jit
def tile_of(matrix, first_column, rows: tl.constexpr, columns: tl.constexpr, pitch: tl.constexpr):
    return matrix + tl.arange(0, rows)[:, None] * pitch + first_column + tl.arange(0, columns)


@triton.jit
def operand(
    matrix, k, rows: tl.constexpr, step: tl.constexpr, depth: tl.constexpr, by_columns: tl.constexpr
):
    if by_columns:
        return tl.load(tile_of(matrix + k * rows, 0, step, rows, rows)).T
    else:
        return tl.load(tile_of(matrix, k, rows, step, depth))


@triton.jit
def matmul(
    a,
    b,
    out,
    m: tl.constexpr,
    n: tl.constexpr,
    depth: tl.constexpr,
    step: tl.constexpr,
    by_columns: tl.constexpr,
):
    sums = tl.zeros((m, n), tl.float32)
    for k in range(0, depth, step):
        left = operand(a, k, m, step, depth, by_columns)
        right = operand(b, k, n, step, depth, by_columns)
        sums = tl.dot(left, right.T, sums)
    tl.store(tile_of(out, 0, m, n, n), sums)


@triton.jit
def attention(q, k, v, out, queries: tl.constexpr, keys: tl.constexpr, dim: tl.constexpr):
    """P goes from registers to tensor memory, where the second MMA reads it."""
    block: tl.constexpr = 64
    rows = tl.load(tile_of(q, 0, queries, dim, dim))
    top = tl.full((queries,), -float("inf"), tl.float32)
    total = tl.zeros((queries,), tl.float32)
    sums = tl.zeros((queries, dim), tl.float32)
    for key in range(0, keys, block):
        scores = tl.dot(rows, tl.load(tile_of(k + key * dim, 0, block, dim, dim)).T)
        new_top = tl.maximum(top, tl.max(scores, 1))
        probs = tl.exp(scores - new_top[:, None])
        correction = tl.exp(top - new_top)
        total = total * correction + tl.sum(probs, 1)
        values = tl.load(tile_of(v + key * dim, 0, block, dim, dim))
        sums = tl.dot(probs.to(values.dtype), values, sums * correction[:, None])
        top = new_top
    tl.store(tile_of(out, 0, queries, dim, dim), sums / total[:, None])


@triton.jit
def swizzled_scales(scales, step, rows: tl.constexpr, blocks: tl.constexpr):
    """From truetile's swizzled layout, as (1, rows / 128, blocks / 4, 2, 256) in a descriptor."""
    tiles = scales.load([0, 0, step * (blocks // 4), 0, 0]).reshape(
        rows // 128, blocks // 4, 32, 4, 4
    )
    return tiles.trans(0, 3, 2, 1, 4).reshape(rows, blocks)


@triton.jit
def scaled_matmul(
    a,
    a_scales,
    b,
    b_scales,
    out,
    m: tl.constexpr,
    n: tl.constexpr,
    steps: tl.constexpr,
    blocks: tl.constexpr,
    element: tl.constexpr,
):
    """The inputs are tensor descriptors. A step is 128 bytes of each row, in so many `blocks`."""
    sums = tl.zeros((m, n), tl.float32)
    for step in range(steps):
        sums = tl.dot_scaled(
            a.load([0, step * 128]),
            swizzled_scales(a_scales, step, m, blocks),
            element,
            b.load([0, step * 128]).T,
            swizzled_scales(b_scales, step, n, blocks),
            element,
            sums,
        )
    tl.store(tile_of(out, 0, m, n, n), sums)
