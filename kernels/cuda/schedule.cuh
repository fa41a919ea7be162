// Which tiles a persistent block computes, and how blocks that share a tile add up their parts.
//
// Whole tiles would leave multiprocessors idle in the last wave. So the first `streamed` tiles are
// laid end to end along K and cut into one equal stretch per block (stream-K), and only the rest
// are dealt out whole. The block that has a tile's end finishes it.
//
// A block works through its stretch backwards. The part that another block waits for thus comes
// first, and waits only go to blocks of lower index, which the GPU starts earlier: no deadlock.
#pragma once
#include "ptx.cuh"

struct Work {
  i64 tokens;
  i64 tiles, streamed;
  const int* groups;  // if GROUPED: for each tile of tokens, its expert and how many there are
  u64* flags;         // [block, warp]
  float4* parts;      // [block, warp, sums / 4, lane]
};

struct Piece {
  int tile, first_step, end_step;
  int expert, first_token, tokens, row_tile;
};

template <int STEPS, int ROW_BLOCKS>
struct Schedule {
  const Work& work;
  int begin, end, next_whole;

  INLINE Schedule(const Work& work)
      : work(work), begin(cut(blockIdx.x)), end(cut(blockIdx.x + 1)), next_whole(work.streamed + blockIdx.x) {}

  // The step at which a block's stretch begins.
  INLINE int cut(u32 block) const { return GROUPED ? 0 : block * u32(work.streamed * STEPS) / gridDim.x; }

  INLINE bool next(Piece& piece) {
    if (begin < end) {
      const int tile = (end - 1) / STEPS;
      piece = {tile, max(begin - tile * STEPS, 0), end - tile * STEPS};
      end = tile * STEPS;
    } else {
      piece = {next_whole, 0, STEPS};
      next_whole += gridDim.x;
    }
    if (piece.tile >= work.tiles) return false;
    if (GROUPED) {
      const int group = piece.tile / ROW_BLOCKS;
      piece.expert = work.groups[2 * group], piece.tokens = work.groups[2 * group + 1];
      piece.first_token = group * TOKENS;
      piece.row_tile = piece.tile % ROW_BLOCKS;
    } else {
      // Bands of 8 token tiles, so that blocks running together share both operands in L2.
      const u32 band = piece.tile / (8 * ROW_BLOCKS), within = piece.tile % (8 * ROW_BLOCKS);
      const u32 height = min(ceil_div(work.tokens, TOKENS) - 8 * band, 8);
      piece.first_token = (8 * band + within % height) * TOKENS;
      piece.tokens = min(int(work.tokens) - piece.first_token, TOKENS);
      piece.row_tile = within / height;
    }
    return piece.tokens > 0;
  }

  // The flags are in memory that nobody cleared. Every launch lowers each flag that it raises, so
  // only a coincidence of 64 bits could raise one early.
  static constexpr u64 RAISED = 0x9E3779B97F4A7C15;

  template <int WARPS, int SUMS>
  INLINE void hand_over(const float (&sums)[SUMS], int warp) const {
    const int lane = threadIdx.x % 32, slot = blockIdx.x * WARPS + warp;
    float4* part = work.parts + slot * (SUMS / 4 * 32) + lane;
    UNROLL for (int i = 0; i < SUMS; i += 4) {
      __stcg(part + i / 4 * 32, make_float4(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]));
    }
    __syncwarp();
    if (lane == 0) store_release(work.flags + slot, RAISED);
  }

  // Adds the earlier parts of a tile, always in the same order. There are at most 32.
  template <int WARPS, int SUMS>
  INLINE void collect(float (&sums)[SUMS], int warp, int tile) const {
    const int lane = threadIdx.x % 32, nearest = (blockIdx.x - 1) * WARPS + warp;
    const bool shares = lane < blockIdx.x && cut(blockIdx.x - lane) > tile * STEPS;
    if (shares) {  // lane i looks after the block i + 1 before this one
      u64* flag = work.flags + nearest - lane * WARPS;
      while (load_acquire(flag) != RAISED) {}
      *flag = 0;
    }
    __syncwarp();
    const int blocks = __popc(__ballot_sync(~0u, shares));
    NO_UNROLL for (int block = 0; block < blocks; ++block) {
      const float4* part = work.parts + (nearest - block * WARPS) * (SUMS / 4 * 32) + lane;
      UNROLL for (int i = 0; i < SUMS; i += 4) {
        const float4 more = __ldcg(part + i / 4 * 32);
        sums[i] += more.x, sums[i + 1] += more.y, sums[i + 2] += more.z, sums[i + 3] += more.w;
      }
    }
  }
};
