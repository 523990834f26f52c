// A consumer warpgroup of the paged kernel: the forward mainloop, on packed rows.
#pragma once

#include "common/mask.cuh"
#include "common/scores.cuh"
#include "sm90/forward_mainloop.cuh"
#include "sm90/paged/half_queries.cuh"
#include "sm90/paged/items.cuh"
#include "sm90/store.cuh"

namespace truetile::kernels::sm90 {

template <PagedConfig kPaged, class Shared>
class PagedConsumer {
 public:
  TT_DEVICE PagedConsumer(const PagedParams& params, Shared& shared, int warp)
      : params_(params),
        q_(shared.q[warp / 4]),
        warp_(warp),
        items_(shared.board),
        mainloop_(shared, warp) {}

  TT_DEVICE void run() {
    start_loading_q(items_.wait());
    items_.for_each([&](const Item& item) {
      const Range own = steps_seen(item);
      const float key_scale =
          own.empty() ? 1 : value_of(params_.k.scale, item.kv_head) * finish_loading_q();
      OnlineSoftmax softmax(params_.scores.to_log2 * (kConfig.alibi ? 1 : key_scale));
      Accumulator<kValueDim> output = {};
      mainloop_.skip(own.begin);
      if (own.empty()) {
        mainloop_.pass_turn();
      } else {
        attend(item, own, key_scale, softmax, output);
      }
      mainloop_.skip(ptx::uniform(item.steps) - own.end);
      start_loading_q(items_.wait(1));
      write(item, softmax.finish(), output);
    });
  }

 private:
  static constexpr ForwardConfig kConfig = kPaged.forward;
  static constexpr ForwardConfig kProducts = [] {
    ForwardConfig config = kConfig;
    if (kPaged.fp8()) config.element = Element::float16;
    return config;
  }();
  static constexpr int kKeys = kConfig.block_keys;
  static constexpr int kValueDim = kConfig.value_dim;

  // A packed row of a request.
  struct Row {
    u32 token;
    u32 head;
    bool exists;
  };

  // The warp's 16 rows of an item. It is a copy, since reads of the board queue behind the
  // products.
  struct WarpRows {
    int first;
    int first_head;
    u32 queries;
    const Divisor& group;

    TT_DEVICE Row operator[](int index) const {
      const u32 token = group.divide(first + index);
      return {token, first_head + first + index - token * group.value,
              first >= 0 && token < queries};
    }
  };

  TT_DEVICE int warp_row(const Item& item) const { return item.row + warp_ * kWarpRows; }

  TT_DEVICE WarpRows rows_of(const Item& item) const {
    const Divisor& group = params_.heads.group;
    return {warp_row(item), static_cast<int>(item.kv_head * group.value),
            static_cast<u32>(item.request.band.queries), group};
  }

  TT_DEVICE Range steps_seen(const Item& item) const {
    const Range steps = item.of_warpgroup[warp_ / 4].steps;
    return {ptx::uniform(steps.begin), ptx::uniform(steps.end)};
  }

  // Each warp copies its own rows, which need not be evenly spaced. Those that do not exist are
  // zero.
  TT_DEVICE void start_loading_q(const Item& item) {
    if (!item.exists() || steps_seen(item).empty()) return;
    const int lane = ptx::fresh_lane();
    const WarpRows rows = rows_of(item);
    const u16* const request = params_.q + params_.q_strides.of(item.request) + lane % 8 * 8;
#pragma unroll
    for (int first = 0; first < kWarpRows; first += 4) {
      const int index = first + static_cast<u32>(lane) / 8;
      const Row row = rows[index];
      const u16* const source = request + params_.q_strides.within(row.token, row.head);
      const u32 destination = q_.place(warp_ % 4 * kWarpRows + index, lane % 8 * 8).address;
#pragma unroll
      for (int panel = 0; panel < q_.kPanels; ++panel) {
        const int column = panel * q_.kPanelColumns + lane % 8 * 8;
        ptx::copy_chunk(destination + panel * q_.kPanelBytes, source + panel * q_.kPanelColumns,
                        row.exists && column < params_.head_dim);
      }
    }
  }

  // Returns a further factor of the scores.
  TT_DEVICE float finish_loading_q() {
    ptx::wait_for_copies();
    __syncwarp();
    float factor = 1;
    if constexpr (kProducts.element != kConfig.element)
      factor = bfloat16_to_float16(q_, warp_ % 4 * kWarpRows);
    if (!kConfig.q_in_registers) ptx::fence_async_proxy();
    __syncwarp();
    return factor;
  }

  TT_DEVICE void attend(const Item& item, Range steps, float key_scale, OnlineSoftmax& softmax,
                        Accumulator<kValueDim>& output) {
    const Band& band = item.request.band;
    const BandMask mask(band, item.of_warpgroup[warp_ / 4].tokens, warp_row(item),
                        params_.heads.group.value);
    PackedScoreModifier modifier(params_.scores, key_scale);
    if constexpr (kConfig.alibi) {
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        const Row row = rows_of(item)[fragment_row(i, ptx::fresh_lane())];
        modifier.place_row(i, band.position(row.token), item.request.index, row.head);
      }
    }
    const auto modify = [&](Accumulator<kKeys>& scores, int key) {
      if constexpr (kConfig.alibi) modifier.apply(scores, key);
      mask.apply(scores, key, -ptx::infinity());
    };
    mainloop_.attend(q_, ptx::uniform(item.top_key) - steps.begin * kKeys, steps.size(), softmax,
                     output, modify, [] {});
  }

  TT_DEVICE void write(const Item& item, RowTotals totals, Accumulator<kValueDim>& output) const {
    const PagedRequest request = item.request;
    const PagedResults& results = params_.results;
    const int lane = ptx::fresh_lane();
    const Row rows[] = {rows_of(item)[fragment_row(0, lane)], rows_of(item)[fragment_row(1, lane)]};
    if (!ptx::any_lane(rows[0].exists || rows[1].exists)) return;

    const bool whole = ptx::uniform(request.splits) == 1;
    const bool real = request.kind == Sequence::Kind::real;
    const float value_scale = real ? value_of(params_.v.scale, item.kv_head) : 1;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      if (request.kind == Sequence::Kind::broken)
        totals.normalizer[i] = totals.lse[i] = totals.weight[i].sum = ptx::nan();
      if (whole && real && results.sinks.data != nullptr)
        totals.add_sink(i, lookup(results.sinks, 0, rows[i].head));
      totals.normalizer[i] *= value_scale;
    }
    output.scale_rows(totals.normalizer);

    if (whole) {
      Operand<kValueDim> rounded;
      output.template round_into<kConfig.element>(rounded);
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        const auto [token, head, exists] = rows[i];
        store_row(rounded, i, results.out + params_.out_strides.of(request, token, head),
                  exists ? results.value_dim : 0);
        if (results.lse != nullptr && exists && lane % 4 == 0) {
          results.lse[params_.lse_strides.of(request, token, head)] = totals.lse[i];
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        if (rows[i].exists) write_partial(item, rows[i], i, totals.weight[i], output);
      }
    }
    __syncwarp();
  }

  TT_DEVICE void write_partial(const Item& item, Row row, int thread_row, Weight weight,
                               Accumulator<kValueDim>& output) const {
    const PagedRequest& request = item.request;
    const PagedResults& results = params_.results;
    const u32 heads = params_.heads.all();
    const u32 stride = request.band.queries * heads;
    const u32 index = row.token * heads + row.head;
    const u32 partial = request.first_partial + item.split * stride + index;
    const int first_column = fragment_column(ptx::fresh_lane());
    float* const destination =
        results.partial_out + i64{partial} * results.value_dim + first_column;
#pragma unroll
    for (int column = 0; column < kValueDim; column += 8) {
      if (column >= results.value_dim) break;
      *reinterpret_cast<float2*>(destination + column) = {output.at(thread_row, column / 4),
                                                          output.at(thread_row, column / 4 + 1)};
    }
    if (first_column != 0) return;
    results.partial_weights[partial] = weight;
    if (item.split != 0) return;
    results.merged[request.first_merged + index] = {
        params_.out_strides.of(request, row.token, row.head),
        params_.lse_strides.of(request, row.token, row.head),
        partial,
        stride,
        request.splits,
        static_cast<int>(row.head)};
  }

  const PagedParams& params_;
  SharedTile<kWarpgroupRows, kConfig.head_dim>& q_;
  int warp_;  // counted from the first consumer
  ItemCursor items_;
  ForwardMainloop<kProducts, Shared, kPaged.fp8() && kValueDim == 256> mainloop_;
};

}  // namespace truetile::kernels::sm90
