"""Small programs for a pair of CTAs on Blackwell, in the Gluon of Triton 3.9.

Each computes one tile of `a @ b.T` in `steps` of 128 bytes. The inputs are tensor descriptors,
which both CTAs load onto the first one's barrier.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier, tma

BY_ROWS = gl.constexpr(((1, 0),))  # each CTA has half of the rows
IN_BOTH = gl.constexpr(((0, 0),))


@gluon.jit
def room_for(descriptor):
    return gl.allocate_shared_memory(descriptor.dtype, descriptor.block_shape, descriptor.layout)


@gluon.jit
def new_barrier(two_ctas: gl.constexpr):
    barrier = mbarrier.allocate_mbarrier(two_ctas=two_ctas)
    mbarrier.init(barrier, count=1)
    return barrier


@gluon.jit
def in_tensor_memory(dtype: gl.constexpr, rows: gl.constexpr, columns: gl.constexpr):
    layout: gl.constexpr = blackwell.TensorMemoryLayout(
        (rows // 2, columns), 1, cga_layout=BY_ROWS, two_ctas=True
    )
    return blackwell.allocate_tensor_memory(dtype, (rows, columns), layout)


@gluon.jit
def offsets_of(tile, pitch: gl.constexpr):
    layout: gl.constexpr = tile.get_reg_layout()
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))
    return rows[:, None] * pitch + gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def pair_matmul(a, b, out, steps: gl.constexpr):
    left, right = room_for(a), room_for(b)
    loaded, multiplied = new_barrier(True), new_barrier(False)
    sums = in_tensor_memory(gl.float32, a.block_shape[0], b.block_shape[0])
    for step in range(steps):
        mbarrier.expect(loaded, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [0, step * 64], loaded, left)
        tma.async_load(b, [0, step * 64], loaded, right)
        mbarrier.wait(loaded, step % 2, deps=[left, right])
        blackwell.tcgen05_mma(
            left, right.permute((1, 0)), sums, use_acc=step > 0, mbarriers=[multiplied]
        )
        mbarrier.wait(multiplied, step % 2, deps=[left, right])
    gl.store(out + offsets_of(sums, b.block_shape[0]), sums.load())


@gluon.jit
def pair_matmul_from_tensor_memory(a, b, out, m: gl.constexpr, steps: gl.constexpr):
    """`a` is a pointer, and goes through registers."""
    left, right = in_tensor_memory(b.dtype, m, 64), room_for(b)
    loaded, multiplied = new_barrier(True), new_barrier(False)
    sums = in_tensor_memory(gl.float32, m, b.block_shape[0])
    for step in range(steps):
        left.store(gl.load(a + step * 64 + offsets_of(left, steps * 64)))
        mbarrier.expect(loaded, b.nbytes_per_cta)
        tma.async_load(b, [0, step * 64], loaded, right)
        mbarrier.wait(loaded, step % 2, deps=[right])
        blackwell.tcgen05_mma(
            left, right.permute((1, 0)), sums, use_acc=step > 0, mbarriers=[multiplied]
        )
        mbarrier.wait(multiplied, step % 2, deps=[right])
    gl.store(out + offsets_of(sums, b.block_shape[0]), sums.load())


@gluon.jit
def copied_scales(tiles, split: gl.constexpr):
    """From truetile's swizzled layout, as (1, rows / 128, blocks / 4, 2, 256)."""
    shape: gl.constexpr = (tiles.shape[1] * 128, tiles.shape[2] * 4)
    scales = blackwell.allocate_tensor_memory(
        tiles.dtype, shape, blackwell.TensorMemoryScalesLayout(split)
    )
    by_rows = tiles.reshape((tiles.shape[1], tiles.shape[2], 32, 4, 4)).permute((0, 3, 2, 1, 4))
    blackwell.tcgen05_copy(by_rows.reshape(shape), scales)
    return scales


@gluon.jit
def pair_scaled_matmul(a, a_scales, b, b_scales, out, steps: gl.constexpr, element: gl.constexpr):
    left, left_tiles = room_for(a), room_for(a_scales)
    right, right_tiles = room_for(b), room_for(b_scales)
    loaded, multiplied = new_barrier(True), new_barrier(False)
    sums = in_tensor_memory(gl.float32, a.block_shape[0], b.block_shape[0])
    for step in range(steps):
        mbarrier.expect(
            loaded,
            a.nbytes_per_cta + b.nbytes_per_cta + a_scales.nbytes_per_cta + b_scales.nbytes_per_cta,
        )
        tma.async_load(a, [0, step * 128], loaded, left)
        tma.async_load(b, [0, step * 128], loaded, right)
        tma.async_load(a_scales, [0, 0, step * a_scales.block_shape[2], 0, 0], loaded, left_tiles)
        tma.async_load(b_scales, [0, 0, step * b_scales.block_shape[2], 0, 0], loaded, right_tiles)
        mbarrier.wait(loaded, step % 2, deps=[left, right, left_tiles, right_tiles])
        blackwell.tcgen05_mma_scaled(
            left,
            right.permute((1, 0)),
            sums,
            copied_scales(left_tiles, BY_ROWS),
            copied_scales(right_tiles, IN_BOTH),
            element,
            element,
            use_acc=step > 0,
            mbarriers=[multiplied],
        )
        mbarrier.wait(multiplied, step % 2, deps=[left, right, left_tiles, right_tiles])
    gl.store(out + offsets_of(sums, b.block_shape[0]), sums.load())
