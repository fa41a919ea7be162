// A stage of tiled.cu in shared memory, and the copies that fill it.
//
// A stage holds SPLITS slices of 64 columns. Its weight rows are in slots: slot 8i + g of a warp is
// lane g's row in group i. Those are OWN neighbouring rows of each matrix, so that the lane's results
// for a token make one store.
//
// Macros: GROUPS (of 8 rows) and TOKEN_TILES (of 8 tokens) in a warp; ROW_WARPS, TOKEN_WARPS and
// SPLITS, the warps along each axis; TOKENS, in a tile; GATED.
#pragma once
#include "weight.cuh"

constexpr int WARPS = ROW_WARPS * TOKEN_WARPS * SPLITS, THREADS = 32 * WARPS;
constexpr int MATRICES = GATED ? 2 : 1, OWN = GROUPS / MATRICES;  // groups alternate between up and gate
constexpr int SLOTS = 8 * GROUPS * ROW_WARPS, ROWS = SLOTS / MATRICES;
constexpr int SLICE = 64, STEP = SLICE * SPLITS, STEPS = ceil_div(K, STEP);
// In vectors of 16 bytes.
constexpr int SLICE_VECTORS = SLICE * BITS / 128, ROW_VECTORS = SLICE_VECTORS * SPLITS, X_VECTORS = STEP / 8;

using Matrices = Weight[MATRICES];

// What belongs to a row is kept at its rank, so that a lane finds its own side by side.
INLINE int rank_of(int slot) { return slot / (8 * GROUPS) * 8 * GROUPS + slot % 8 * GROUPS + slot / 8 % GROUPS; }

struct __align__(128) Stage {
  uint4 x[TOKENS][X_VECTORS];
  uint4 data[SLOTS][ROW_VECTORS];
  u32 scales[SPLITS][HAS_BLOCK_SCALES ? SLOTS : 4];  // by rank: the word that has the slice's

  // Lane t loads vector 2t or 2t + 1 of a slice, and two tokens are served together.
  INLINE uint4& x_at(int token, int vector) { return x[token][vector ^ token % 2]; }

  // Lanes load whole slices of narrower weights, and as many rows together as fill 128 bytes. Rows
  // that would have a slice in the same banks swap their slices.
  INLINE uint4& data_at(int slot, int vector) {
    constexpr int IN_LINE = 8 / SLICE_VECTORS, PLACES = IN_LINE < SPLITS ? IN_LINE : SPLITS;
    const int swap = BITS == 16 ? slot % 2 : slot / (IN_LINE / PLACES) % PLACES * SLICE_VECTORS;
    return data[slot][vector ^ swap];
  }
};

// The rows of one tile. Those past the end repeat the last, and are never stored.
struct Rows {
  const Matrices& weights;
  int expert, first, n;

  INLINE const Weight& weight(int rank) const { return weights[rank % MATRICES]; }
  INLINE int row(int rank) const { return min(first + rank / MATRICES, n - 1); }
  INLINE const u8* data(int rank) const { return weight(rank).data.at(expert, row(rank)); }
  INLINE const u8* scales(int rank) const { return weight(rank).scales(expert, row(rank)); }
};

// One thread's copies. Past the end of a row or of the tokens they bring zeros.
struct Loader {
  static constexpr int X_TURNS = ceil_div(TOKENS * X_VECTORS, THREADS);
  static constexpr int DATA_TURNS = ceil_div(SLOTS * ROW_VECTORS, THREADS);
  static constexpr int SCALE_TURNS = ceil_div(SLOTS * SPLITS, THREADS);
  const u16* x;
  i64 x_stride;
  int tokens;
  const u8* data[DATA_TURNS];
  const u8* scales[SCALE_TURNS];

  // The line that a thread copies from in a turn, where WIDTH threads share one.
  template <int WIDTH>
  static INLINE int line(int turn) {
    return turn * (THREADS / WIDTH) + threadIdx.x / WIDTH;
  }

  INLINE Loader(const u16* first_token, i64 x_stride, int tokens, const Rows& rows)
      : x(first_token + line<X_VECTORS>(0) * x_stride + threadIdx.x % X_VECTORS * 8), x_stride(x_stride), tokens(tokens) {
    UNROLL for (int turn = 0; turn < DATA_TURNS; ++turn) {
      data[turn] = rows.data(rank_of(line<ROW_VECTORS>(turn))) + threadIdx.x % ROW_VECTORS * 16;
    }
    UNROLL for (int turn = 0; turn < SCALE_TURNS; ++turn) scales[turn] = rows.scales(line<SPLITS>(turn));
  }

  // Nothing is read from column `end` on.
  INLINE void copy(Stage& stage, int step, int end) const {
    const int x_vector = threadIdx.x % X_VECTORS, vector = threadIdx.x % ROW_VECTORS, left = end - step * STEP;
    UNROLL for (int turn = 0; turn < DATA_TURNS; ++turn) {
      const int slot = line<ROW_VECTORS>(turn);
      if (SLOTS * ROW_VECTORS % THREADS && slot >= SLOTS) continue;
      stream_to_shared(stage.data_at(slot, vector), data[turn] + step * 16 * ROW_VECTORS, vector * 128 / BITS < left);
    }
    if (HAS_BLOCK_SCALES) copy_scales(stage, step, end);
    UNROLL for (int turn = 0; turn < X_TURNS; ++turn) {
      const int token = line<X_VECTORS>(turn);
      if (TOKENS * X_VECTORS % THREADS && token >= TOKENS) continue;
      const u16* from = x + turn * (THREADS / X_VECTORS) * x_stride + step * STEP;
      stream_to_shared(stage.x_at(token, x_vector), from, 8 * x_vector < left && token < tokens);
    }
    end_group_of_copies();
  }

  // A slice has four E4M3 scales, one float32, or two E8M0. Those two may be a word's second half.
  INLINE void copy_scales(Stage& stage, int step, int end) const {
    const u32 slice = threadIdx.x % SPLITS, column = step * STEP + slice * SLICE, block = column / BLOCK_K;
    const bool is_whole = SCALES == Scaling::block || K % SLICE == 0 || column + SLICE <= K;
    const u32 bytes = SCALES == Scaling::block ? 4 : is_whole ? SLICE / BLOCK_K : BLOCKS - block;
    UNROLL for (int turn = 0; turn < SCALE_TURNS; ++turn) {
      const int rank = line<SPLITS>(turn);
      if (SLOTS * SPLITS % THREADS && rank >= SLOTS) continue;
      const u8* from = scales[turn] + scale_offset(block);
      const u32 before = SCALES == Scaling::e8m0 ? u64(from) % 4 : 0;
      copy_word(stage.scales[slice][rank], from - before, int(column) < end ? before + bytes : 0);
    }
  }
};
