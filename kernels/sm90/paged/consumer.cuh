// A consumer warpgroup of the paged kernel: the forward mainloop, on packed rows.
#pragma once

#include "common/mask.cuh"
#include "common/paged_results.cuh"
#include "common/scores.cuh"
#include "sm90/forward_mainloop.cuh"
#include "sm90/paged/config.hpp"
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
        mainloop_(shared, warp, params.part_steps) {}

  TT_DEVICE void run() {
    // An item that ends in a product is wound up under it, and the next one's Q fetched. Before its
    // last step the next item may not have been drawn, and a bad page id not have been met.
    bool wound_up = false;
    items_.for_each([&](const Item& item) {
      if (!wound_up) start_loading_q(item);
      const Range own = steps_seen(item);
      const int steps_after = ptx::uniform(item.steps) - own.end;
      const float key_scale =
          own.empty()
              ? 1
              : value_of(params_.k.scale, item.request.index, item.kv_head) * finish_loading_q();
      OnlineSoftmax softmax(params_.scores.to_log2 * (kConfig.alibi ? 1 : key_scale));
      Accumulator<kValueDim> output = {};
      RowEnd ends[kThreadRows];
      const auto end_rows = [&] {
        write_statistics(params_, item, rows_of(item), softmax.finish(), params_.v.scale, ends);
      };
      wound_up = !own.empty() && steps_after == 0;
      mainloop_.skip(own.begin);
      if (own.empty()) {
        mainloop_.pass_turn();
      } else {
        attend(item, own, key_scale, softmax, output, [&] {
          if (!wound_up) return;
          start_loading_q(items_.wait(1));
          end_rows();
        });
      }
      if (!wound_up) {
        mainloop_.skip(steps_after);
        end_rows();
      }
      write(ends, output);
    });
    if constexpr (kStagedBytes > 0) ptx::wait_for_store_reads<0>();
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
  static constexpr int kStagedBytes = kConfig.staging_columns * kElementBytes;  // a row

  TT_DEVICE int warp_row(const Item& item) const { return item.row + warp_ * kWarpRows; }

  TT_DEVICE PackedRows rows_of(const Item& item) const {
    return {item, warp_row(item), params_.schedule.heads.group};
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
    const PackedRows rows = rows_of(item);
    const u16* const request = params_.q.data + params_.q.strides.of(item.request) + lane % 8 * 8;
#pragma unroll
    for (int first = 0; first < kWarpRows; first += 4) {
      const int index = first + static_cast<u32>(lane) / 8;
      const PackedRow row = rows[index];
      const u16* const source = request + params_.q.strides.within(row.token, row.head);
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
                        Accumulator<kValueDim>& output, auto wind_up) {
    const Band& band = item.request.band;
    const BandMask mask(band, item.of_warpgroup[warp_ / 4].tokens, warp_row(item),
                        params_.schedule.heads.group.value);
    const PackedScoreModifier modifier(params_.scores, key_scale, item, rows_of(item));
    const auto modify = [&](Accumulator<kKeys>& scores, int key) {
      if constexpr (kConfig.alibi) modifier.apply(scores, key);
      mask.apply(scores, key, -ptx::infinity());
    };
    mainloop_.attend(
        q_, ptx::uniform(item.top_key) - steps.begin * kKeys, steps.size(), softmax, output, modify,
        NoDropout(), [] {}, wind_up);
  }

  TT_DEVICE void write(const RowEnd (&ends)[kThreadRows], Accumulator<kValueDim>& output) const {
    const int columns = params_.results.value_dim;
    if constexpr (kStagedBytes == 0) return write_rows<kConfig.element>(ends, output, 0, columns);
    write_rows<kConfig.element>(ends, output, 0, columns, [&](const Operand<kValueDim>& rounded) {
      const auto of = [&](int i) { return ends[i].exists ? ends[i].destination : nullptr; };
      const int row = ptx::fresh_lane() % 4;
      const u32 staging =
          ptx::shared_address(&shared_memory<Shared>() + 1) + warp_ * kWarpRows * kStagedBytes;
      store_scattered(rounded, staging, kStagedBytes,
                      row == 0   ? of(0)
                      : row == 1 ? of(1)
                                 : nullptr,
                      columns);
    });
  }

  const PagedParams& params_;
  SharedTile<kWarpgroupRows, kConfig.head_dim>& q_;
  int warp_;  // counted from the first consumer
  ItemCursor items_;
  ForwardMainloop<kProducts, Shared, false, kPaged.fp8() && kValueDim == 256> mainloop_;
};

}  // namespace truetile::kernels::sm90
