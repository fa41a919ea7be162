// out = activate(gate(x), up(x)) for FP4 weights and many tokens, on Hopper.
//
// The product is computed transposed, so that the weights are wgmma's A operand, which can come
// from registers: they are decoded on their way from shared memory and never stored expanded.
// One warpgroup fills a ring of stages, each 128 columns deep, and the others multiply.
//
// Macros: TOKENS (in a tile), CONSUMERS (warpgroups, each with 64 rows of A),
// STAGES, RESIDENT (blocks on a multiprocessor), GATED, GROUPED, SCALE_UNIT (the type in which
// scales can be loaded), SHARED_BYTES.
#include "schedule.cuh"
#include "weight.cuh"

static_assert(BITS == 4 && HALF == MMA_HALF);

constexpr int STEP = 128, STEP_BYTES = STEP / 2, STEPS = ceil_div(K, STEP);
constexpr int MATRICES = GATED ? 2 : 1;
constexpr int WARPS = 4 * CONSUMERS;

// A lane holds two rows of A, and which rows of the weights those are is ours to say. They are up's
// and gate's of one output, so that it can activate, or else neighbours, so that it stores 32 bits.
constexpr int ROWS = 16 * WARPS / MATRICES;  // of each matrix, in a tile

INLINE int row_of(int which, int warp) {
  const int pair = 8 * warp + threadIdx.x % 32 / 4;
  return GATED ? pair : 2 * pair + which;
}

struct Stage {
  u16 x[2][TOKENS][64];
  uint4 data[MATRICES][ROWS][4];  // the 16 bytes at [row][i] lie at [row][i ^ row / 2 % 4]
  uint4 scales[MATRICES][ROWS];   // a 16-bit multiplier for every 16 columns
};

struct Shared {
  Stage stages[STAGES];
  Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Stage) % 1024 == 0 && sizeof(Shared) <= SHARED_BYTES);

struct Arguments {
  TensorMap x, data[MATRICES];
  Weight weights[MATRICES];
  Work work;
  u16* out;  // [tokens, N]
};

using Tiles = Schedule<STEPS, ceil_div(N, ROWS)>;

// A row's stored scales for one step. Their rows are too short and unaligned for the copy engine.
struct StoredScales {
  static constexpr int BYTES = STEP / BLOCK_K, UNIT = sizeof(SCALE_UNIT);
  SCALE_UNIT units[BYTES / UNIT];

  INLINE void load(const u8* row, int step) {
    UNROLL for (int i = 0; i < BYTES / UNIT; ++i) {
      const int block = step * BYTES + i * UNIT;
      units[i] = K % STEP == 0 || block < BLOCKS ? *(const SCALE_UNIT*)(row + scale_offset(block)) : 0;
    }
  }

  INLINE uint4 multipliers() const {
    u64 bytes = 0;
    UNROLL for (int i = 0; i < BYTES / UNIT; ++i) bytes |= u64(units[i]) << 8 * UNIT * i;
    u32 pairs[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      if (SCALES == Scaling::e4m3) pairs[i] = e4m3_multipliers(bytes >> i / 2 * 32, i % 2);
      // The scale itself, in bf16. Byte 0 is 2^-127, a subnormal whose top mantissa bit is set.
      if (SCALES == Scaling::e8m0) pairs[i] = both_halves(max(u32(bytes >> 8 * i & 0xFF) << 7, 0x40u));
    }
    return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
  }
};

// The warps take turns, which hides the latency of their loads. More of them than stages could run
// two phases of a barrier ahead, which its parity cannot tell from none.
constexpr int PRODUCERS = STAGES < 4 ? STAGES : 4;

INLINE void produce(Shared& shared, const Arguments& args, int warp) {
  const int lane = threadIdx.x % 32;
  Piece piece;
  if (Tiles ahead(args.work); !GROUPED && lane == 0 && ahead.next(piece)) {
    const int end = min(piece.end_step, piece.first_step + 16);
    NO_UNROLL for (int step = piece.first_step + warp; step < end; step += 4) {
      for (auto& map : args.data) map.prefetch_into_l2(0, piece.row_tile * ROWS, step * STEP_BYTES);
    }
    args.x.prefetch_self();
  }
  wait_for_inputs();

  u32 count = 0;
  for (Tiles tiles(args.work); tiles.next(piece);) {
    const int first_row = piece.row_tile * ROWS;
    NO_UNROLL for (int step = piece.first_step; step < piece.end_step; ++step, ++count) {
      if (count % PRODUCERS != warp) continue;
      StoredScales scales[MATRICES][ROWS / 32];
      UNROLL for (int m = 0; m < MATRICES; ++m) {
        UNROLL for (int i = 0; i < ROWS / 32; ++i) {
          const int row = min(first_row + 32 * i + lane, N - 1);
          scales[m][i].load(args.weights[m].scales(piece.expert, row), step);
        }
      }
      Stage& stage = shared.stages[count % STAGES];
      Barrier& full = shared.full[count % STAGES];
      shared.empty[count % STAGES].wait(count / STAGES - 1);
      if (lane == 0) {
        full.arrive_expecting(sizeof(stage.x) + sizeof(stage.data));
        UNROLL for (int m = 0; m < MATRICES; ++m) {
          args.data[m].copy(stage.data[m], piece.expert, first_row, step * STEP_BYTES, full);
        }
        UNROLL for (int i = 0; i < 2; ++i) {
          args.x.copy(stage.x[i], 0, piece.first_token, step * STEP + 64 * i, full);
        }
      }
      UNROLL for (int m = 0; m < MATRICES; ++m) {
        UNROLL for (int i = 0; i < ROWS / 32; ++i) {
          stage.scales[m][32 * i + lane] = scales[m][i].multipliers();
        }
      }
      full.arrive_as_warp();
    }
  }
}

// One row's step. x is in its natural order, so lane t needs columns 2t and 2t + 1 of every 8:
// byte t of every word. codes[i] has those of columns 32i to 32i + 31.
struct RowStep {
  u32 codes[4], scales[4];

  INLINE void load(const Stage& stage, int matrix, int row) {
    const u32 byte_t_of_both = 0x40 + 0x11 * (threadIdx.x % 4);
    UNROLL for (int i = 0; i < 4; ++i) {
      const uint4 words = stage.data[matrix][row][i ^ row / 2 % 4];
      codes[i] = permute(permute(words.x, words.y, byte_t_of_both),
                         permute(words.z, words.w, byte_t_of_both), 0x5410);
    }
    *(uint4*)scales = stage.scales[matrix][row];
  }

  // The scaled pair from the index-th 8 columns.
  INLINE u32 pair(int index) const {
    const u32 word = codes[index / 4], low = word & 0x0F0F0F0F, high = word >> 4 & 0x0F0F0F0F;
    // One byte of each goes to the bottom of a half. The sign of either, being 0, fills the rest.
    u32 moved = move_e2m1<0>(permute(low, high, 0x8480 + 0x0101 * (index % 4)));
    if (SCALES == Scaling::e8m0) moved = multiply_pairs<false>(moved, pair_of_powers(DEFICIT));
    return multiply_pairs<HALF>(moved, broadcast(scales[index / 4], index / 2 % 2));
  }
};

using Sums = float[TOKENS / 2];

// Each half of the step is decoded while the half before it is being multiplied.
template <typename Callback>
INLINE void multiply(Sums& sums, const Stage& stage, int warp, Callback earlier_stages_done) {
  RowStep rows[2];
  UNROLL for (int i = 0; i < 2; ++i) rows[i].load(stage, i % MATRICES, row_of(i, warp));
  UNROLL for (int half = 0; half < 2; ++half) {
    u32 a[4][4];
    UNROLL for (int i = 0; i < 16; ++i) pin(a[i / 4][i % 4] = rows[i % 2].pair(8 * half + i / 2));
    const u32 x = shared_address(stage.x) / 16 + half * sizeof(stage.x[0]) / 16;
    wgmma_begin();
    UNROLL for (int i = 0; i < 4; ++i) wgmma(sums, a[i], b_descriptor(x + 2 * i));
    wgmma_commit();
    wgmma_wait<1>();
    if (half == 0) earlier_stages_done();
  }
}

INLINE void store(u16* out, const Sums& sums, const Finish (&finish)[2], const Piece& piece, int warp) {
  const int t = threadIdx.x % 4, row = piece.row_tile * ROWS + row_of(0, warp);
  const int tokens = row < N ? piece.tokens - 2 * t : 0;
  out += i64(piece.first_token + 2 * t) * N + row;
  UNROLL for (int i = 0; i < TOKENS / 4; ++i) {
    const int token = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
    const float first = finish[0](sums[at]), second = finish[1](sums[at + 2]);
    if (token >= tokens) continue;
    if (GATED) {
      out[i64(token) * N] = narrow<HALF>(activate(second, first));
    } else {
      *(u32*)(out + i64(token) * N) = narrow_pair<HALF>(activate(first), activate(second));
    }
  }
}

INLINE void consume(Shared& shared, const Arguments& args, int warp) {
  wait_for_inputs();
  u32 next = 0, phase = 0;
  Piece piece;
  for (Tiles tiles(args.work); tiles.next(piece);) {
    Finish finish[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      const int row = min(piece.row_tile * ROWS + row_of(i, warp), N - 1);
      finish[i] = Finish(args.weights[i % MATRICES], piece.expert, row);
    }
    Sums sums = {};
    UNROLL for (float& sum : sums) pin(sum);

    const auto release_previous = [&] { shared.empty[(next ? next : STAGES) - 1].arrive_as_warp(); };
    NO_UNROLL for (int step = piece.first_step; step < piece.end_step; ++step) {
      shared.full[next].wait(phase);
      multiply(sums, shared.stages[next], warp, [&] {
        if (step != piece.first_step) release_previous();
      });
      if (++next == STAGES) next = 0, phase ^= 1;
    }
    wgmma_wait<0>();
    UNROLL for (float& sum : sums) pin(sum);
    release_previous();

    if (!GROUPED && piece.end_step < STEPS) {
      tiles.hand_over<WARPS>(sums, warp);
    } else {
      if (!GROUPED && piece.first_step > 0) tiles.collect<WARPS>(sums, warp, piece.tile);
      store(args.out, sums, finish, piece, warp);
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, RESIDENT)
    pipeline(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 memory[];
  // Hidden behind a shuffle, the address stays in a register instead of being derived in each step.
  Shared& shared = *(Shared*)__cvta_shared_to_generic(uniform(shared_address(memory)));
  const int warp = warp_index();
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(2);  // one for the copies, one for the scales
    shared.empty[threadIdx.x].init(WARPS);
  }
  __syncthreads();
  let_next_kernel_start();

  // 128 sums and two batches of operands exceed an even share of the registers, which is 168.
  constexpr bool UNEVEN = CONSUMERS == 2 && TOKENS == 256;
  if (warp >= WARPS) {
    if (UNEVEN) give_up_registers<72>();
    produce(shared, args, warp - WARPS);
  } else {
    if (UNEVEN) take_registers<216>();
    consume(shared, args, warp);
  }
}
