// Every operation. To add one, include its api.hpp here and name it in the list.
#pragma once

#include "ops/attention/api.hpp"
#include "ops/experts/api.hpp"
#include "ops/gemm/api.hpp"
#include "ops/indexer/api.hpp"
#include "ops/kvcache/api.hpp"
#include "ops/mask/api.hpp"
#include "ops/merge/api.hpp"
#include "ops/mla/api.hpp"
#include "ops/paged/api.hpp"
#include "ops/quantize/api.hpp"
#include "ops/sparse/api.hpp"

namespace truetile::ops {

template <class... Ops>
struct List {};

// clang-format off
using Operations = List<
    Attention,
    AttentionBackwardPass,
    MaskedAttention,
    MaskedAttentionBackwardPass,
    PackMask,
    PackIntervals,
    IndexMask,
    VarlenAttention,
    VarlenAttentionBackwardPass,
    QuantizedAttention,
    QuantizedVarlenAttention,
    MergeAttention,
    MergeAttentionBackward,
    PagedAttention,
    MaskedPagedAttention,
    QuantizedPagedAttention,
    AppendKv,
    KvCacheAttention,
    QuantizedKvCacheAttention,
    MlaDecode,
    PackedMlaDecode,
    SparseAttention,
    SparseAttentionWithMaxima,
    AppendLatent,
    SelectKeys,
    ScoreKeys,
    Quantize,
    Dequantize,
    ConvertScales,
    Repack,
    ScaledMm,
    GroupedMm,
    PaddedGroupedMm,
    GroupedMmWeightGradient,
    Moe>;
// clang-format on

}  // namespace truetile::ops
