// One warp's share of a product with few tokens, with the weights going from memory to registers.
//
// The weights are the A operand of mma.sync and the tokens are the columns of B. Lane (g, t) owns
// row g of each group of 8 rows, and bytes 16t to 16t + 15 of each 64-byte chunk of that row. The
// instruction thinks that those are other columns, but a dot product does not depend on the order
// of its terms: the lane puts the matching activations in B. So the checkpoint's layout is read as
// it is, and no weight passes through shared memory.
//
// Macros: GROUPS (of 8 rows), TOKEN_TILES (of 8 tokens), WARPS, DEPTH (chunks in flight),
// ALIGNED (rows start on 16 bytes and their scales on 2; otherwise on 8 and 1).
#pragma once
#include "partners.cuh"
#include "staging.cuh"
#include "weight.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int CHUNK_BYTES = 64, CHUNKS = ceil_div(ROW_BYTES, CHUNK_BYTES);
constexpr int LANE_K = 16 * 8 / BITS;  // the columns of a chunk that one lane owns
// A lane decodes its part of a chunk in units: a word of codes, or the two words that one mma takes.
constexpr int UNIT_PAIRS = BITS == 4 ? 4 : 2, UNITS = LANE_K / 2 / UNIT_PAIRS;

// Where a lane reads next: column k of its row in each group, and of its token in each tile.
struct Cursor {
  u32 k = 0;
  const u8* data[GROUPS];
  const u8* scales[GROUPS];
  const u16* x[TOKEN_TILES];
  bool has_token[TOKEN_TILES];  // a column of B without a token holds anything, and is not stored

  INLINE void set_row(int group, const Weight& w, int expert, int row) {
    row = min(row, N - 1);  // rows past the end are computed and never stored
    data[group] = w.data.at(expert, row);
    scales[group] = w.scales(expert, row);
  }

  INLINE void advance(u32 columns) {
    // Scale offsets grow evenly over whole tiles of 4 blocks, which makes the step a constant.
    const u32 from = columns % (TILED ? 4 * BLOCK_K : BLOCK_K) == 0 ? 0 : k;
    const u32 step = scale_offset((from + columns) / BLOCK_K) - scale_offset(from / BLOCK_K);
    UNROLL for (auto& row : data) row += columns * BITS / 8;
    UNROLL for (auto& row : scales) row += step;
    UNROLL for (auto& row : x) row += columns;
    k += columns;
  }

  INLINE bool within_row(u32 ahead) const { return K % (4 * LANE_K) == 0 || k + ahead < K; }
};

// [token tile][group][i]: the lane's row of that group, for token 2t + i of the tile. An odd last
// group has a spare one below it.
using Sums = float[TOKEN_TILES][GROUPS + GROUPS % 2][2];

// A lane's part of one chunk, and the activations for it. What lies past the end of the row is zero.
struct Chunk {
  u32 data[GROUPS][4];
  u32 scales[GROUPS];
};

struct Inputs {
  uint4 x[TOKEN_TILES][LANE_K / 8];
};

INLINE u32 load_scales(const Cursor& from, int group) {
  const u8* at = from.scales[group];
  if (!HAS_BLOCK_SCALES || !from.within_row(0)) return 0;
  if (SCALES == Scaling::block) return *(const u32*)at;
  if (SCALES == Scaling::e8m0) return *at;
  if (ALIGNED) return *(const u16*)at;
  return at[0] | (from.within_row(16) ? at[1] << 8 : 0);
}

INLINE void load(Chunk& to, const Cursor& from) {
  if (K % (4 * LANE_K) != 0) to = {};
  UNROLL for (int group = 0; group < GROUPS; ++group) {
    if (ALIGNED) {
      if (from.within_row(0)) stream_16_bytes(to.data[group], from.data[group]);
    } else {
      if (from.within_row(0)) stream_8_bytes(to.data[group], from.data[group]);
      if (from.within_row(LANE_K / 2)) stream_8_bytes(to.data[group] + 2, from.data[group] + 8);
    }
    to.scales[group] = load_scales(from, group);
  }
}

INLINE void load(Inputs& to, const Cursor& from) {
  if (K % (4 * LANE_K) != 0) to = {};
  UNROLL for (int tile = 0; tile < TOKEN_TILES; ++tile) {
    if (!from.has_token[tile]) continue;
    UNROLL for (int i = 0; i < LANE_K / 8; ++i) {
      if (from.within_row(8 * i)) to.x[tile][i] = ((const uint4*)from.x[tile])[i];
    }
  }
}

// The scaled weights in a lane's unit `index`. FP4 does not come out in order.
template <bool LARGE_SCALES>
INLINE void decode(u32 (&pairs)[UNIT_PAIRS], const u32 (&words)[4], u32 scales, int index) {
#if BITS == 4
  move_e2m1(pairs, words[index]);
#else
  UNROLL for (int i = 0; i < UNIT_PAIRS; ++i) {
    pairs[i] = BITS == 8 ? move_e4m3(words[index], i) : words[UNIT_PAIRS * index + i];
  }
#endif
  UNROLL for (u32& pair : pairs) {
    if (SCALES == Scaling::e4m3) {
      pair = multiply_pairs<MMA_HALF>(pair, broadcast(e4m3_multipliers(scales, false), index / 2));
    } else if (SCALES == Scaling::e8m0) {
      const u32 byte = LARGE_SCALES ? min(scales, LARGEST_E8M0) : scales;
      pair = multiply_pairs<false>(pair, e8m0_multiplier(byte));
      if (LARGE_SCALES) pair = multiply_pairs<false>(pair, e8m0_excess(scales));
    } else if (BITS == 8 && !MMA_HALF) {
      pair = multiply_pairs<false>(pair, pair_of_powers(DEFICIT));
    }
  }
}

// The activations that match `decode`'s pairs.
INLINE void arrange(u32 (&terms)[X_TERMS][UNIT_PAIRS], const uint4* x, int index) {
  UNROLL for (int i = 0; i < UNIT_PAIRS; ++i) {
    const u32 pair = BITS == 4 ? partners(x[index], i) : ((const u32*)x)[index * UNIT_PAIRS + i];
    UNROLL for (int term = 0; term < X_TERMS; ++term) terms[term][i] = term_of(pair, term);
  }
}

template <bool LARGE_SCALES>
INLINE void multiply(Sums& sums, const Chunk& chunk, const Inputs& in) {
  UNROLL for (int unit = 0; unit < UNITS; ++unit) {
    u32 x[TOKEN_TILES][X_TERMS][UNIT_PAIRS];
    UNROLL for (int tile = 0; tile < TOKEN_TILES; ++tile) arrange(x[tile], in.x[tile], unit);
    UNROLL for (int group = 0; group < GROUPS; group += 2) {
      u32 a[2][UNIT_PAIRS] = {};
      UNROLL for (int i = 0; i < 2 && group + i < GROUPS; ++i) {
        decode<LARGE_SCALES>(a[i], chunk.data[group + i], chunk.scales[group + i], unit);
      }
      UNROLL for (int tile = 0; tile < TOKEN_TILES; ++tile) {
        UNROLL for (auto& b : x[tile]) {
          UNROLL for (int i = 0; i < UNIT_PAIRS; i += 2) {
            mma<MMA_HALF>(sums[tile][group], sums[tile][group + 1], a[0][i], a[1][i], a[0][i + 1],
                          a[1][i + 1], b[i], b[i + 1]);
          }
        }
      }
    }
  }
}

INLINE void consume(Sums& sums, Chunk& chunk, const Inputs& in) {
  if (SCALES == Scaling::block) {
    Sums unscaled = {};
    multiply<false>(unscaled, chunk, in);
    UNROLL for (int group = 0; group < GROUPS; ++group) {
      // Lane t = 0 is within the row even where the last chunk is partial.
      const float scale = __uint_as_float(__shfl_sync(~0u, chunk.scales[group], 0, 4));
      UNROLL for (int i = 0; i < 2 * TOKEN_TILES; ++i) {
        sums[i / 2][group][i % 2] += scale * unscaled[i / 2][group][i % 2];
      }
    }
    return;
  }
  u32 largest = 0;
  UNROLL for (u32 scale : chunk.scales) largest = max(largest, scale);
  // The usual product is not in an `else`, since the next loads could then start only after it.
  if (SCALES == Scaling::e8m0 && __any_sync(~0u, largest > LARGEST_E8M0)) {
    multiply<true>(sums, chunk, in);
    chunk = {};
  }
  multiply<false>(sums, chunk, in);
}

template <int STEP, typename Slot>
INLINE void refill(Slot& slot, Cursor& cursor, int chunk) {
  if (chunk < CHUNKS) load(slot, cursor);
  cursor.advance(4 * LANE_K * STEP);
}

// Adds chunks first, first + STEP, ... to `sums`. If STAGED, x comes by `staging` instead of `cursor`.
//
// Weights and activations are refilled apart. The assembler then predicates the loads instead of
// branching over them, and so can start each as soon as its registers are free.
template <int STEP>
INLINE void accumulate(Sums& sums, Cursor cursor, int first, const Staging staging = {}) {
  Chunk weights[DEPTH] = {};
  Inputs inputs[DEPTH] = {};
  cursor.advance((4 * first + threadIdx.x % 4) * LANE_K);
  Cursor input_cursor = cursor;
  UNROLL for (int i = 0; i < DEPTH; ++i) {
    refill<STEP>(weights[i], cursor, first + i * STEP);
    if (!STAGED) refill<STEP>(inputs[i], input_cursor, first + i * STEP);
  }
  if (STAGED) staging.fetch(4 * LANE_K * first);
  NO_UNROLL for (int chunk = first; chunk < CHUNKS;) {
    UNROLL for (int i = 0; i < DEPTH; ++i, chunk += STEP) {
      if (STAGED) {
        staging.take(inputs[i].x);
        staging.fetch(4 * LANE_K * (chunk + STEP));
      }
      if (i == 0 || chunk < CHUNKS) consume(sums, weights[i], inputs[i]);
      refill<STEP>(weights[i], cursor, chunk + DEPTH * STEP);
      if (!STAGED) refill<STEP>(inputs[i], input_cursor, chunk + DEPTH * STEP);
    }
  }
}
