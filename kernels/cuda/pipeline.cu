// Linears that share an input, or experts, for FP4 weights and many tokens, on Hopper.
//
// The product is computed transposed, so that the weights are wgmma's A operand, which can come
// from registers: they are decoded on their way from shared memory and never stored expanded.
// One warpgroup fills a ring of stages, each 128 columns deep, and the others multiply.
//
// If ARRANGED, x comes in the order of arrange.cu, which makes decoding cheaper. With ARRANGED_OUTPUT
// the result is in that order, for a next product.
//
// Other macros: TOKENS (in a tile), CONSUMERS (warpgroups, each with 64 rows of A), STAGES, RESIDENT
// (blocks on a multiprocessor), GROUPED, ROW_TILES (of all outputs), SCALE_UNIT (the type in which
// scales can be loaded), SHARED_BYTES.
#include "hopper.cuh"
#include "outputs.cuh"
#include "schedule.cuh"

static_assert(BITS == 4 && HALF == MMA_HALF && !WIDE);

constexpr int STEP = 128, STEP_BYTES = STEP / 2, STEPS = ceil_div(K, STEP);
constexpr int MATRICES = GATED ? 2 : 1;
constexpr int WARPS = 4 * CONSUMERS;

// A lane holds two rows of A, and which rows of the weights those are is ours to say. They are up's
// and gate's of one output, so that it can activate, or else neighbours, so that it stores 32 bits.
constexpr int ROWS = 16 * WARPS / MATRICES;  // of each matrix, in a tile

INLINE int place_of(int which, int warp, int g) {
  return GATED ? 8 * warp + g : 2 * (8 * warp + g) + which;
}

INLINE int row_of(int which, int warp, int g) {
  const int place = place_of(which, warp, g), i = place / 8 % 4, t = place / 2 % 4;
  return ARRANGED_OUTPUT ? place / 32 * 32 + 8 * t + i + place % 2 * 4 : place;
}

struct Stage {
  u16 x[2][TOKENS][64];
  uint4 data[MATRICES][ROWS][4];  // the 16 bytes at [row][i] lie at [row][i ^ row / 2 % 4]
  uint4 scales[MATRICES][ROWS];   // see StoredScales::multipliers
};

struct Shared {
  Stage stages[STAGES];
  Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Stage) % 1024 == 0 && sizeof(Shared) <= SHARED_BYTES);

struct Arguments {
  TensorMap x, data[OUTPUTS][MATRICES];
  Weight weights[OUTPUTS][MATRICES];
  Work work;
  Residual residual;
  Output outputs[OUTPUTS];
};

using Tiles = Schedule<STEPS, ROW_TILES>;

// A tile's rows, within one output of n. Those past the end repeat the last, and are never stored.
struct Rows {
  int output, first, n;

  INLINE Rows(const Arguments& args, const Piece& piece) {
    const Place place = locate<ROWS>(args.outputs, piece.row_tile);
    output = place.output, first = place.index * ROWS, n = OUTPUTS == 1 ? N : args.outputs[output].n;
  }

  INLINE int at(int offset) const { return min(first + offset, n - 1); }
};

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

  // For NVFP4, four 16-bit multipliers for the first 16 of each 32 columns, then four for the rest.
  // For MXFP4, four for the 32, then a pair to multiply by first if they had no room for DEFICIT.
  INLINE uint4 multipliers() const {
    u64 bytes = 0;
    UNROLL for (int i = 0; i < BYTES / UNIT; ++i) bytes |= u64(units[i]) << 8 * UNIT * i;
    if (SCALES == Scaling::e4m3) {
      const u32 even = permute(bytes, bytes >> 32, 0x6420), odd = permute(bytes, bytes >> 32, 0x7531);
      return make_uint4(e4m3_multipliers(even, false), e4m3_multipliers(even, true),
                        e4m3_multipliers(odd, false), e4m3_multipliers(odd, true));
    }
    const bool has_room = (bytes & 0x80808080) == 0;  // then all are under LARGEST_E8M0
    const auto pair = [&](u32 selector) {
      const u32 exponents = permute(bytes, 0, selector) + (has_room ? both_halves(DEFICIT) : 0);
      return __vmaxu2(exponents << 7, both_halves(0x40));  // 2^-127 is the top bit of the mantissa
    };
    return make_uint4(pair(0x4140), pair(0x4342), pair_of_powers(has_room ? 0 : DEFICIT), 0);
  }
};

// The warps take turns, which hides the latency of their loads. More of them than stages could run
// two phases of a barrier ahead, which its parity cannot tell from none.
constexpr int PRODUCERS = STAGES < 4 ? STAGES : 4;

INLINE void produce(Shared& shared, const Arguments& args, int warp) {
  const int lane = threadIdx.x % 32;
  Piece piece;
  if (Tiles ahead(args.work); !GROUPED && lane == 0 && ahead.next(piece)) {
    const Rows rows(args, piece);
    const int end = min(piece.end_step, piece.first_step + 16);
    NO_UNROLL for (int step = piece.first_step + warp; step < end; step += 4) {
      for (auto& map : args.data[rows.output]) map.prefetch_into_l2(0, rows.first, step * STEP_BYTES);
    }
    args.x.prefetch_self();
  }
  wait_for_inputs();

  u32 count = 0;
  for (Tiles tiles(args.work); tiles.next(piece);) {
    const Rows rows(args, piece);
    NO_UNROLL for (int step = piece.first_step; step < piece.end_step; ++step, ++count) {
      if (count % PRODUCERS != warp) continue;
      StoredScales scales[MATRICES][ROWS / 32];
      UNROLL for (int m = 0; m < MATRICES; ++m) {
        UNROLL for (int i = 0; i < ROWS / 32; ++i) {
          scales[m][i].load(args.weights[rows.output][m].scales(piece.expert, rows.at(32 * i + lane)), step);
        }
      }
      Stage& stage = shared.stages[count % STAGES];
      Barrier& full = shared.full[count % STAGES];
      shared.empty[count % STAGES].wait(count / STAGES - 1);
      if (lane == 0) {
        full.arrive_expecting(sizeof(stage.x) + sizeof(stage.data));
        UNROLL for (int m = 0; m < MATRICES; ++m) {
          args.data[rows.output][m].copy(stage.data[m], piece.expert, rows.first, step * STEP_BYTES, full);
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

// A lane's share of one row's step. Of each stretch of 32 columns it needs four pairs, at the places
// 8i + 2t and 8i + 2t + 1. Those are word t if ARRANGED, and else byte t of each word i.
struct RowStep {
  u32 words[4][2];  // if not ARRANGED, two bytes in each, at bits 0 and 16
  u32 scales[4];

  INLINE RowStep(const Stage& stage, int which, int warp) {
    const int lane = threadIdx.x % 32, t = lane % 4, matrix = which % MATRICES;
    const int own = row_of(which, warp, lane / 4), named = row_of(which, warp, lane % 8);
    u32 whole[4];
    if (ARRANGED) load_matrices(whole, &stage.data[matrix][named][lane / 8 ^ named / 2 % 4]);
    UNROLL for (int i = 0; i < 4; ++i) {
      if (ARRANGED) {
        words[i][0] = whole[i];
      } else {
        const uint4 all = stage.data[matrix][own][i ^ own / 2 % 4];
        words[i][0] = permute(all.x, all.y, 0x0400 + 0x0101 * t);
        words[i][1] = permute(all.z, all.w, 0x0400 + 0x0101 * t);
      }
    }
    const uint4& multipliers = stage.scales[matrix][own];
    if (ARRANGED && SCALES == Scaling::e4m3) {
      *(uint2*)scales = ((const uint2*)&multipliers)[t / 2];
    } else {
      *(uint4*)scales = multipliers;
    }
  }

  INLINE void move(u32 (&pairs)[4], int stretch) const {
    if (ARRANGED) return move_e2m1(pairs, words[stretch][0]);
    UNROLL for (int i = 0; i < 2; ++i) {
      u32 crossed[4];  // the first codes of both bytes, then the second ones
      move_e2m1(crossed, words[stretch][i]);
      pairs[2 * i] = permute(crossed[0], crossed[1], 0x5410);
      pairs[2 * i + 1] = permute(crossed[0], crossed[1], 0x7632);
    }
  }

  INLINE u32 multiplier(int stretch, int pair) const {
    const int block = !ARRANGED && SCALES == Scaling::e4m3 ? pair / 2 : 0;
    return broadcast(scales[2 * block + stretch / 2], stretch % 2);
  }

  INLINE u32 first_multiplier() const { return SCALES == Scaling::e8m0 ? scales[2] : pair_of_powers(0); }
};

// The A operands of the four wgmmas in one half of a step.
template <bool TWICE>
INLINE void decode(u32 (&a)[4][4], const RowStep (&rows)[2], int half) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const RowStep& row = rows[i % 2];
    const int stretch = 2 * half + i / 2;
    u32 pairs[4];
    row.move(pairs, stretch);
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      if (TWICE) pairs[pair] = multiply_pairs<false>(pairs[pair], row.first_multiplier());
      u32& operand = a[i / 2 * 2 + pair / 2][pair % 2 * 2 + i % 2];
      pin(operand = multiply_pairs<HALF>(pairs[pair], row.multiplier(stretch, pair)));
    }
  }
}

using Sums = float[TOKENS / 2];

// Each half of the step is decoded while the half before it is being multiplied.
template <typename Callback>
INLINE void multiply(Sums& sums, const Stage& stage, int warp, Callback earlier_stages_done) {
  const u32 x = uniform(shared_address(stage.x) / 16);  // or each wgmma would wait for its own copy
  const RowStep rows[2] = {{stage, 0, warp}, {stage, 1, warp}};
  const bool large = (rows[0].first_multiplier() | rows[1].first_multiplier()) != pair_of_powers(0);
  const bool twice = SCALES == Scaling::e8m0 && __any_sync(~0u, large);
  UNROLL for (int half = 0; half < 2; ++half) {
    u32 a[4][4];
    if (__builtin_expect(twice, false)) {
      decode<true>(a, rows, half);
    } else {
      decode<false>(a, rows, half);
    }
    wgmma_begin();
    UNROLL for (int i = 0; i < 4; ++i) {
      wgmma(sums, a[i], b_descriptor(x + half * sizeof(stage.x[0]) / 16 + 2 * i));
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (half == 0) earlier_stages_done();
  }
}

INLINE void store(const Arguments& args, const Sums& sums, const Finish (&finish)[2], const Piece& piece,
                  const Rows& rows, int warp) {
  const int t = threadIdx.x % 4, row = rows.first + place_of(0, warp, threadIdx.x % 32 / 4);
  const int first_token = piece.first_token + 2 * t, tokens = row < rows.n ? piece.tokens - 2 * t : 0;
  const auto token_of = [](int i) { return i / 2 * 8 + i % 2; };
  // Every residual is loaded before anything is stored, which might be the same memory.
  float residuals[TOKENS / 4][2 / MATRICES];
  UNROLL for (int i = 0; i < TOKENS / 4; ++i) {
    UNROLL for (int j = 0; j < 2 / MATRICES; ++j) {
      residuals[i][j] = token_of(i) < tokens ? args.residual.at(first_token + token_of(i), row + j) : -0.f;
    }
  }
  u16* out = (u16*)args.outputs[rows.output].values + i64(first_token) * rows.n + row;
  UNROLL for (int i = 0; i < TOKENS / 4; ++i) {
    const int at = i / 2 * 4 + i % 2;
    const float first = finish[0](sums[at]), second = finish[1](sums[at + 2]);
    if (token_of(i) >= tokens) continue;
    u16* to = out + i64(token_of(i)) * rows.n;
    if constexpr (GATED) {
      *to = narrow<HALF>(activate(second, first) + residuals[i][0]);
    } else {
      *(u32*)to = narrow_pair<HALF>(activate(first) + residuals[i][0], activate(second) + residuals[i][1]);
    }
  }
}

INLINE void consume(Shared& shared, const Arguments& args, int warp) {
  wait_for_inputs();
  u32 next = 0, phase = 0;
  Piece piece;
  for (Tiles tiles(args.work); tiles.next(piece);) {
    const Rows rows(args, piece);
    Finish finish[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      const int row = rows.at(row_of(i, warp, threadIdx.x % 32 / 4));
      finish[i] = Finish(args.weights[rows.output][i % MATRICES], piece.expert, row);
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
      store(args, sums, finish, piece, rows, warp);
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
