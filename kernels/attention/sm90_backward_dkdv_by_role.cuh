// The dKdV kernel for head dims above 128, where dK and dV do not both fit one warpgroup's
// registers. The two consumers keep the same 64 keys, and divide the work by role:
//   the first   S^T = K Q^T      P     dV += P^T dO
//   the second  dP^T = V dO^T    dS    dK += dS^T Q
// Each thread of the first hands its P to its twin in the second, through shared memory. They
// ping-pong, so the arithmetic of one runs under the MMAs of the other.
//
// The first has more arithmetic and sets the pace, and its waits for shared memory would cost the
// call 2 to 3% on an H100. So it masks before the exponentials, stores each element of P as it is
// made, and reads the log sums under its MMAs. At dim 192, K and V arrive through the pipelines of
// Q and dO and go to registers at once, which leaves room for four stages.
//
// If the call has room for it, the second also stores its dS (sm90_stored_ds.cuh). It does so under
// the MMA that reads the same registers, which is 5% faster than before its turn.
//
// The barriers are those of sm90_backward_mainloop.cuh, and two named ones that guard the handover.
// Registers hold one gradient (dim / 2), one block and its operand (3/4 block_columns), the log
// sums (block_columns / 4), and a quarter of the held columns.
#pragma once

#include "attention/sm90_backward_mainloop.cuh"

namespace truetile::kernels::sm90 {

template <BackwardConfig kConfig>
struct BackwardDkdvByRole {
  static constexpr Element kElement = kConfig.element;
  static constexpr int kQueries = kConfig.block_columns;
  static_assert(kConfig.warpgroups == 2);

  // One block of float32, guarded by two named barriers.
  class Handover {
   public:
    static TT_DEVICE void open() { ptx::named_barrier_arrive(kEmpty, kThreads); }

    // Each value leaves as soon as it is made, so that the slow stores drain under the arithmetic.
    TT_DEVICE void send(auto value) {
      ptx::named_barrier_sync(kEmpty, kThreads);
#pragma unroll
      for (int i = 0; i < 4 * kQuads; i += 4)
        own(i / 4) = {value(i), value(i + 1), value(i + 2), value(i + 3)};
      ptx::named_barrier_arrive(kFull, kThreads);
    }

    TT_DEVICE void multiply(Accumulator<kQueries>& block) {
      ptx::named_barrier_sync(kFull, kThreads);
#pragma unroll
      for (int i = 0; i < 4 * kQuads; i += 4) {
        const float4 factors = own(i / 4);
        block.values[i] *= factors.x;
        block.values[i + 1] *= factors.y;
        block.values[i + 2] *= factors.z;
        block.values[i + 3] *= factors.w;
      }
      open();
    }

   private:
    static constexpr int kEmpty = kFirstSharedBarrier + 2;  // after the ping-pong barriers
    static constexpr int kFull = kEmpty + 1;
    static constexpr int kThreads = 2 * kWarpgroupThreads;
    static constexpr int kQuads = kQueries / 8;

    TT_DEVICE float4& own(int quad) { return quads_[quad][threadIdx.x % kWarpgroupThreads]; }

    float4 quads_[kQuads][kWarpgroupThreads];
  };

  using Mainloop = BackwardMainloop<kConfig, Handover>;
  using Consumer = typename Mainloop::Consumer;
  using Step = typename Mainloop::Step;
  using Block = Accumulator<kQueries>;

  // A role starts a block with prepare() and start(), and convert() turns that into the left
  // operand of its gradient. The right one is the block at state().
  struct ValueRole {
    Consumer& consumer;
    Carry<kConfig.value_dim / 2>& carry;
    BandMask<kConfig.can_store_ds()> mask = {consumer.band(), consumer.rows, consumer.warp_row()};
    typename Mainloop::ResidentHead k = consumer.resident_head();
    Accumulator<kConfig.value_dim> gradient = {};
    ColumnLogSums<kQueries> log_sums;

    TT_DEVICE auto& state() { return consumer.values; }
    TT_DEVICE const auto& right_operand() const { return consumer.streamed_value(); }

    TT_DEVICE void prepare(Block& /*scores*/) { consumer.heads.wait_until_full(); }

    TT_DEVICE void start(Block& scores) {
      start_mma_transposed(scores, k, consumer.streamed_head());
      log_sums.read(consumer.log_sums());
    }

    TT_DEVICE void convert(Block& scores, Step step, const auto& kept) {
      const ScoreParams& params = consumer.params.scores;
      consumer.release_residents_after(step, kConfig.held_head_dim == kConfig.head_dim);
      consumer.complete(scores);
      Block chain;
      if constexpr (kConfig.modifies_scores) {
        chain.for_each([](float& value, int, int) { value = 1; });
        modify_scores(scores, chain, consumer.modifier(step), params, step.column);
      }
      recompute_log_probs(scores, log_sums, params.to_log2, consumer.boost());
      mask.apply(scores, step.column, -ptx::infinity());
      consumer.shared.exchange.send([&](int i) {
        const float prob = scores.values[i] = ptx::exp2(scores.values[i]);
        if constexpr (kConfig.modifies_scores) return chain.values[i] * prob;
        return prob;
      });
      consumer.heads.release_and_advance();
      kept.keep(scores);
    }

    TT_DEVICE void keep(const Operand<kQueries>& /*p*/, int /*head*/, int /*column*/) const {}

    TT_DEVICE void write() {
      consumer.write(gradient, carry, consumer.gain(), consumer.params.value_gradient);
    }
  };

  struct KeyRole {
    Consumer& consumer;
    Carry<kConfig.head_dim / 2>& carry;
    DsWriter<kConfig.can_store_ds()> ds_writer = consumer.ds_writer();
    typename Mainloop::ResidentValue v = consumer.resident_value();
    Accumulator<kConfig.head_dim> gradient = {};

    TT_DEVICE auto& state() { return consumer.heads; }
    TT_DEVICE const auto& right_operand() const { return consumer.streamed_head(); }

    TT_DEVICE void prepare(Block& dp) {
      consumer.values.wait_until_full();
      consumer.before_dp(dp);
      if constexpr (!kConfig.dropout) ptx::pin(dp.values);
    }

    TT_DEVICE void start(Block& dp) {
      start_mma_transposed<!kConfig.dropout>(dp, v, consumer.streamed_value());
    }

    TT_DEVICE void convert(Block& dp, Step step, const auto& kept) {
      consumer.after_dp(dp, kept);
      if constexpr (kConfig.dropout) {
        ptx::pin(dp.values);
        sync_warpgroup(consumer.warpgroup());  // all have read the shifts
      }
      consumer.values.release_and_advance();
      consumer.release_residents_after(step, kConfig.held_value_dim == kConfig.value_dim);
      consumer.complete(dp);
      consumer.shared.exchange.multiply(dp);
    }

    TT_DEVICE void keep(const Operand<kQueries>& ds, int head, int column) const {
      ds_writer.write(ds, head, column);
    }

    TT_DEVICE void write() {
      consumer.write(gradient, carry, consumer.params.scale, consumer.params.head_gradient);
    }
  };

  // A turn starts a block and then accumulates the one before, under which the arithmetic begins.
  // So a head takes one turn more than it has blocks.
  template <class Role>
  static TT_DEVICE void work_on_head(Role& role, Step& step) {
    const auto& ping_pong = role.consumer.ping_pong;
    Block block;
    Operand<kQueries> operand;
    // The other role waited for the right operand before its last turn.
    const auto start_gradient = [&] {
      start_mma_accumulate(role.gradient, operand, role.right_operand());
    };
    const auto finish_gradient = [&] {
      wait_mma<0>(role.gradient, operand);
      role.state().release_and_advance();
    };
    const auto finish_block = [&]<int kLater> {
      const auto kept = role.consumer.draw(step);
      wait_mma<kLater>(block);
      role.convert(block, step, kept);
    };
    const auto prepare = [&] {
      role.consumer.count_block([&](bool first) { role.carry.take(role.gradient.values, first); });
      role.prepare(block);
    };

    prepare();
    ping_pong.wait();
    role.start(block);
    ping_pong.signal();
    finish_block.template operator()<0>();
    block.template round_into<kElement>(operand);
#pragma unroll 1
    while (step.next()) {
      prepare();
      ping_pong.wait();
      role.start(block);
      start_gradient();
      ping_pong.signal();
      finish_block.template operator()<1>();
      role.keep(operand, step.head, step.column + kQueries);
      finish_gradient();
      block.template round_into<kElement>(operand);
    }
    ping_pong.wait();
    start_gradient();
    ping_pong.signal();
    role.keep(operand, step.head, step.column);
    finish_gradient();
  }

  template <class Role, int kDim>
  static TT_DEVICE void play(Consumer& consumer) {
    while (consumer.receive()) {
      Carry<kDim / 2> carry;
      Role role = {consumer, carry};
      consumer.walk(consumer.rows, [&](Step& step) { work_on_head(role, step); });
      role.write();
    }
  }

  static TT_DEVICE void run(const BackwardParams& params) {
    Mainloop::run(params, [](Consumer& consumer) {
      if (consumer.warpgroup() == 0) {
        play<ValueRole, kConfig.value_dim>(consumer);
      } else {
        Handover::open();
        play<KeyRole, kConfig.head_dim>(consumer);
      }
    });
  }
};

}  // namespace truetile::kernels::sm90
