// Linears that share an input, or experts, for many tokens: mma.sync on asynchronous copies. From sm80 on.
//
// As in stream.cuh the weights are the A operand, and a lane puts the activations that match its
// bytes in B. Here lane (g, t) owns columns 16t to 16t + 15 of a slice, which have one scale in every
// format. A warp decodes each weight once for all its tokens. Blocks share tiles as schedule.cuh says.
//
// Macros: STAGES, RESIDENT, GROUPED, ROW_TILES (of all outputs), WHOLE (a lane's results are one
// aligned store).
#include "outputs.cuh"
#include "schedule.cuh"
#include "tiles.cuh"

constexpr int PAIRS = GROUPS / 2;  // of groups: the 16 rows of an mma
constexpr int LANE_WORDS = BITS / 2;  // of a row, in a slice
constexpr int TILE_SUMS = 2 * GROUPS, KEPT_TILES = TOKEN_TILES / SPLITS;
static_assert(GROUPS % 2 == 0 && TOKEN_TILES % SPLITS == 0 && TOKENS == 8 * TOKEN_TILES * TOKEN_WARPS);

// [token tile][group][i]: the lane's row of that group, for token 2t + i of the tile.
using Sums = float[TOKEN_TILES][GROUPS][2];
using Exchange = float4[WARPS][SPLITS > 1 ? TOKEN_TILES * TILE_SUMS / 8 : 1][32];

struct Shared {
  union {
    Stage stages[STAGES];
    Exchange exchange;
  };
  float2 finishes[SLOTS];  // by rank: the factor and the bias
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Arguments {
  const u16* x;  // [tokens, K]
  i64 x_stride;
  Work work;
  Residual residual;
  Output outputs[OUTPUTS];
  Matrices weights[OUTPUTS];
};

using Tiles = Schedule<STEPS, ROW_TILES>;

// Where a lane works. The warps that differ only in their tokens share a tensor core, so one
// without any leaves it to the other.
struct Lane {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, warp = warp_index();
  int first_slot = warp % ROW_WARPS * 8 * GROUPS, first_rank = first_slot + g * GROUPS;
  int first_token = warp / ROW_WARPS % TOKEN_WARPS * 8 * TOKEN_TILES;
  int split = warp / (ROW_WARPS * TOKEN_WARPS);
};

// For each pair of rows, what picks the lane's scale out of both words.
struct Selectors {
  u32 of[PAIRS];

  INLINE Selectors(const Rows& rows, const Lane& lane) {
    const auto byte = [&](int group) { return u64(rows.scales(lane.first_rank + group)) % 4 + lane.t / 2; };
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
      const u32 side_by_side = 0x40 + 0x11 * lane.t, in_halves = byte(2 * pair) + 0x400 + 0x100 * byte(2 * pair + 1);
      of[pair] = SCALES == Scaling::e4m3 ? side_by_side : in_halves;
    }
  }
};

// A lane's part of two rows in one slice.
struct __align__(16) RowPair {
  u32 words[2][LANE_WORDS];
  u32 scales[2];
  u32 multipliers;  // of the first row and of the second

  INLINE void load(Stage& stage, const Lane& lane, int pair, u32 selector, int slice) {
    UNROLL for (int i = 0; i < 2; ++i) {
      const int slot = lane.first_slot + 8 * (2 * pair + i) + lane.g, first = lane.split * SLICE_VECTORS;
      if (BITS == 4) *(uint2*)words[i] = ((uint2*)&stage.data_at(slot, first + lane.t / 2))[lane.t % 2];
      UNROLL for (int v = 0; v < LANE_WORDS / 4; ++v) {
        ((uint4*)words[i])[v] = stage.data_at(slot, first + LANE_WORDS / 4 * lane.t + v);
      }
    }
    if (!HAS_BLOCK_SCALES) return;
    *(uint2*)scales = *(uint2*)&stage.scales[lane.split][lane.first_rank + 2 * pair];
    if (SCALES == Scaling::e4m3) multipliers = e4m3_multipliers(permute(scales[0], scales[1], selector), false);
    if (SCALES == Scaling::e8m0) {
      // Odd slices have the word's other half. 2^-127 is the top bit of the mantissa.
      const u32 bytes = permute(scales[0], scales[1], selector ^ slice % 2 * 0x202) & both_halves(0xFF);
      multipliers = __vmaxu2(bytes << 7, both_halves(0x40));
    }
  }

  // The A operands for the lane's first or second 8 columns, in their natural order.
  //
  // move_e2m1 pairs codes that are 16 bits apart. With a0 to a7 in one row's word and b0 to b7 in the
  // other's, `even` is a0 b0 a2 b2 a4 b4 a6 b6, and `odd` the rest. Their low halves side by side give
  // the pairs (a0, a1), (b0, b1), (a2, a3) and (b2, b3), which is just the operand of an mma.
  INLINE void decode(u32 (&a)[2][4], int half) const {
    const u32 top = words[0][half], bottom = words[1][half];
    const u32 even = select_bits(0x0F0F0F0F, top, bottom << 4), odd = select_bits(0x0F0F0F0F, top >> 4, bottom);
    UNROLL for (int i = 0; i < 2; ++i) {
      if constexpr (BITS == 4) move_e2m1(a[i], permute(even, odd, i ? 0x7632 : 0x5410));
      UNROLL for (int j = 0; j < 4; ++j) {
        u32& operand = a[i][j];
        if constexpr (BITS == 8) operand = move_e4m3(words[j % 2][2 * half + i], j / 2);
        if constexpr (BITS == 16) operand = words[j % 2][4 * half + 2 * i + j / 2];
        if (SCALES != Scaling::e4m3 && DEFICIT != LEFT_OVER) {
          operand = multiply_pairs<false>(operand, pair_of_powers(DEFICIT));
        }
        if (BLOCK_K <= 32) operand = multiply_pairs<MMA_HALF>(operand, broadcast(multipliers, j % 2));
      }
    }
  }
};

INLINE void multiply_half(Sums& sums, const RowPair (&rows)[PAIRS], Stage& stage, const Lane& lane, int half) {
  uint4 x[TOKEN_TILES];
  UNROLL for (int tile = 0; tile < TOKEN_TILES; ++tile) {
    x[tile] = stage.x_at(lane.first_token + 8 * tile + lane.g, 8 * lane.split + 2 * lane.t + half);
  }
  UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
    u32 a[2][4];
    rows[pair].decode(a, half);
    UNROLL for (int pass = 0; pass < 2 * X_TERMS; ++pass) {
      const int i = pass % 2, term = pass / 2;
      UNROLL for (int tile = 0; tile < TOKEN_TILES; ++tile) {
        const u32* b = (const u32*)&x[tile] + 2 * i;
        mma<MMA_HALF>(sums[tile][2 * pair], sums[tile][2 * pair + 1], a[i][0], a[i][1], a[i][2], a[i][3],
                      term_of(b[0], term), term_of(b[1], term));
      }
    }
  }
}

// Adds the warp's slice of a stage. `meanwhile` runs in the middle, where it hides behind the mmas.
template <typename Callback>
INLINE void multiply(Sums& sums, Stage& stage, const Lane& lane, const Selectors& selectors, int step,
                     Callback meanwhile) {
  RowPair rows[PAIRS];
  UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
    rows[pair].load(stage, lane, pair, selectors.of[pair], step * SPLITS + lane.split);
  }
  Sums unscaled = {};
  UNROLL for (int half = 0; half < 2; ++half) {
    multiply_half(SCALES == Scaling::block ? unscaled : sums, rows, stage, lane, half);
    if (half == 0) meanwhile();
  }
  if (SCALES != Scaling::block) return;
  UNROLL for (int group = 0; group < GROUPS; ++group) {
    const float scale = __uint_as_float(rows[group / 2].scales[group % 2]);
    UNROLL for (int i = 0; i < 2 * TOKEN_TILES; ++i) sums[i / 2][group][i % 2] += scale * unscaled[i / 2][group][i % 2];
  }
}

INLINE void accumulate(Sums& sums, Shared& shared, const Arguments& args, const Piece& piece, const Rows& rows,
                       const Lane& lane) {
  const Loader loader(args.x + piece.first_token * args.x_stride, args.x_stride, piece.tokens, rows);
  const int end = min(piece.end_step * STEP, K);
  UNROLL for (int i = 0; i < STAGES - 1; ++i) loader.copy(shared.stages[i], piece.first_step + i, end);
  for (int rank = threadIdx.x; rank < SLOTS; rank += THREADS) {
    const Finish finish(rows.weight(rank), rows.expert, rows.row(rank));
    shared.finishes[rank] = {finish.scaled(1), finish.bias};
  }
  const Selectors selectors(rows, lane);
  int current = 0, free = STAGES - 1;
  NO_UNROLL for (int step = piece.first_step; step < piece.end_step; ++step) {
    wait_for_all_groups_but<STAGES - 2>();
    __syncthreads();
    const auto refill = [&] { loader.copy(shared.stages[free], step + STAGES - 1, end); };
    if (TOKEN_WARPS == 1 || lane.first_token < piece.tokens) {
      multiply(sums, shared.stages[current], lane, selectors, step, refill);
    } else {
      refill();
    }
    free = current;
    if (++current == STAGES) current = 0;
  }
  wait_for_copies();  // of zeros, past the end
}

// Warps that split K swap halves of their tokens, until each has the whole sums of its own
// KEPT_TILES, at the start of `sums`.
INLINE void add_splits(float* sums, Exchange& exchange, const Lane& lane) {
  UNROLL for (int bit = SPLITS / 2; bit > 0; bit /= 2) {
    const int half = bit * KEPT_TILES * TILE_SUMS;
    const bool upper = lane.split & bit;
    const int partner = lane.warp + (upper ? -bit : bit) * ROW_WARPS * TOKEN_WARPS;
    const auto given = [&](int i) { return upper ? sums[i] : sums[half + i]; };
    const auto kept = [&](int i) { return upper ? sums[half + i] : sums[i]; };
    __syncthreads();
    UNROLL for (int i = 0; i < half; i += 4) {
      exchange[partner][i / 4][threadIdx.x % 32] = {given(i), given(i + 1), given(i + 2), given(i + 3)};
    }
    __syncthreads();
    UNROLL for (int i = 0; i < half; i += 4) {
      const float4 more = exchange[lane.warp][i / 4][threadIdx.x % 32];
      UNROLL for (int j = 0; j < 4; ++j) sums[i + j] = kept(i + j) + ((const float*)&more)[j];
    }
  }
}

struct __align__(OWN < 2 ? 4 : 2 * OWN) Results {
  u32 pairs[ceil_div(OWN, 2)];
};

INLINE void store(const Sums& sums, const Shared& shared, const Output& out, const Residual& residual,
                  const Piece& piece, int first_row, const Lane& lane) {
  const int row = first_row + lane.first_rank / MATRICES, n = out.n;
  const auto token_of = [&](int i) { return lane.first_token + (lane.split * KEPT_TILES + i / 2) * 8 + 2 * lane.t + i % 2; };
  const auto finished = [&](int i, int group) {
    const float2 finish = shared.finishes[lane.first_rank + group];
    return sums[i / 2][group][i % 2] * finish.x + finish.y;
  };
  // Every residual is loaded before anything is stored, which might be the same memory.
  float values[2 * KEPT_TILES][OWN];
  UNROLL for (int i = 0; i < 2 * KEPT_TILES; ++i) {
    const int token = piece.first_token + min(token_of(i), piece.tokens - 1);
    UNROLL for (int j = 0; j < OWN; ++j) {
      const float value = GATED ? activate(finished(i, 2 * j + 1), finished(i, 2 * j)) : activate(finished(i, j));
      values[i][j] = value + residual.at(token, min(row + j, n - 1));
    }
  }
  UNROLL for (int i = 0; i < 2 * KEPT_TILES; ++i) {
    const i64 token = piece.first_token + token_of(i);
    if (token_of(i) >= piece.tokens || row >= n) continue;
    if constexpr (WHOLE && OWN >= 2) {
      Results results;
      UNROLL for (int j = 0; j < OWN; j += 2) results.pairs[j / 2] = narrow_pair<HALF>(values[i][j], values[i][j + 1]);
      *(Results*)((u16*)out.values + token * n + row) = results;
    } else {
      UNROLL for (int j = 0; j < OWN; ++j) {
        if (row + j < n) out.store(token, row + j, values[i][j]);
      }
    }
  }
}

INLINE Rows rows_of(const Arguments& args, const Piece& piece, int& output) {
  const Place place = locate<ROWS>(args.outputs, piece.row_tile);
  output = place.output;
  return {args.weights[output], GROUPED ? piece.expert : 0, place.index * ROWS, int(args.outputs[output].n)};
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) tiled(const __grid_constant__ Arguments args) {
  Shared& shared = dynamic_shared<Shared>();
  const Lane lane;
  let_next_kernel_start();
  wait_for_inputs();

  Piece piece;
  for (Tiles tiles(args.work); tiles.next(piece);) {
    int output;
    const Rows rows = rows_of(args, piece, output);
    Sums sums = {};
    accumulate(sums, shared, args, piece, rows, lane);
    add_splits(&sums[0][0][0], shared.exchange, lane);
    auto& kept = *(float(*)[KEPT_TILES * TILE_SUMS])sums;
    if (!GROUPED && piece.end_step < STEPS) {
      tiles.hand_over<WARPS>(kept, lane.warp);
    } else {
      if (!GROUPED && piece.first_step > 0) tiles.collect<WARPS>(kept, lane.warp, piece.tile);
      store(sums, shared, args.outputs[output], args.residual, piece, rows.first, lane);
    }
    __syncthreads();  // the next tile may overwrite all of shared memory
  }
}
