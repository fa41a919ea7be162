// FP4 to FP8 with a scale for each row, for GPUs whose tensor cores take nothing narrower. That scale
// includes the global one. It follows the row's largest block scale, where blocks of zeros do not
// count, as their scale may be anything.
//
// MXFP4: that largest scale becomes 2^6, so its largest code, 6, becomes 384 of E4M3's 448. E4M3 goes
// down to 2^-9, the code 0.5 at a scale of 2^-8. So a weight is exact unless its block's scale is over
// 2^14 times smaller than the largest, and else off by at most 2^-15 of the row's largest weight.
//
// NVFP4: a scale s has all of E4M3's 4 significant bits, and a code is 2^i or 3 * 2^i. So E4M3 can
// hold the weights of one of those two kinds, but not of both. Blocks are scaled for their largest
// code to be 6, which gives the second kind most of the weights' square. The row's scale is therefore
// 6 times a power of two, and with s moved by that power:
//
//   code     6   3     1.5       4      2     1     0.5
//   becomes  s   s/2   s/4       2s/3   s/3   s/6   s/12
//
// The first three are exact. With s = m * 2^j, the others round 4m/3 for an m from 8 to 15: exactly if
// 3 divides m, and at worst 17 1/3 to 18, by 1/26. The power puts the row's largest s in [2^7, 2^8).
// What then falls below E4M3's normal numbers is off by up to 2^-10, which is 2^-17 of that s.
// kernels/widening.py is the definition.
//
// A block of threads takes one row. Macros: THREADS.
#include "weight.cuh"

constexpr bool MX = SCALES == Scaling::e8m0;
constexpr int TOP_EXPONENT = MX ? 6 : 7;
constexpr int WORDS = BLOCK_K / 8, TURNS = ceil_div(BLOCKS, THREADS);

struct Arguments {
  Weight weight;
  uint4* data;    // [experts, N, K]
  float* scales;  // [experts, N]
};

// 2^(byte - 127). Byte 0 is a subnormal, whose top mantissa bit is set.
INLINE float power_of(u32 byte) { return __uint_as_float(max(byte << 23, 1u << 22)); }

// An E4M3 byte over 2^8, which is how it reads in the fields of an fp16.
INLINE float e4m3_over_256(u32 byte) { return widen<true>((signed char)byte * 128 & 0xBF80); }

// Splits each block's scale into the row's and the block's own step, given the row's largest byte.
struct RowScale {
  u32 top;
  float value, to_step = 0;

  INLINE RowScale(u32 largest) : top(largest) {
    if (MX) {
      value = power_of(top) / (1 << TOP_EXPONENT);
    } else {
      const float power = __uint_as_float(__float_as_uint(e4m3_over_256(max(top, 1u))) & 0x7F800000);
      value = power * (256 * 6.f / (1 << TOP_EXPONENT));
      to_step = (1 << TOP_EXPONENT) / 6.f / power;
    }
  }

  INLINE float step(u32 byte) const {
    return MX ? power_of(max(int(byte - top) + 127 + TOP_EXPONENT, 0)) : e4m3_over_256(byte) * to_step;
  }
};

INLINE u32 largest_in_block(u32 value) {
  __shared__ u32 by_warp[THREADS / 32];
  value = __reduce_max_sync(~0u, value);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  UNROLL for (u32 other : by_warp) value = max(value, other);
  return value;
}

// The eight magnitudes of E2M1, times a scale, as E4M3.
struct Table {
  u32 low, high;

  INLINE Table(float scale)
      : low(narrow_to_e4m3(0, scale / 2) | narrow_to_e4m3(scale, 1.5f * scale) << 16),
        high(narrow_to_e4m3(2 * scale, 3 * scale) | narrow_to_e4m3(4 * scale, 6 * scale) << 16) {}

  // Four codes are a permutation's selectors. Their signs top the bytes of codes << 4 and of codes.
  INLINE u32 look_up(u32 codes) const {
    return (permute(codes << 4, codes, 0x5140) & 0x80808080) ^ permute(low, high, codes & 0x7777);
  }

  INLINE uint4 look_up(u32 first, u32 second) const {
    return uint4{look_up(first), look_up(first >> 16), look_up(second), look_up(second >> 16)};
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) widen_rows(const Arguments args) {
  const int expert = blockIdx.x / N, row = blockIdx.x % N;
  let_next_kernel_start();
  wait_for_inputs();

  const float global_scale = Finish(args.weight, expert, row).factor;
  u32 words[TURNS][WORDS] = {}, bytes[TURNS] = {}, top = 0;
  UNROLL for (int i = 0; i < TURNS; ++i) {
    const int block = i * THREADS + threadIdx.x;
    if (block >= BLOCKS) continue;
    const u8* from = args.weight.data.at(expert, row) + 4 * WORDS * block;
    MX ? stream_16_bytes(words[i], from) : stream_8_bytes(words[i], from);
    bytes[i] = args.weight.scales(expert, row)[scale_offset(block)];
  }
  UNROLL for (int i = 0; i < TURNS; ++i) {
    u32 any = 0;
    UNROLL for (u32 word : words[i]) any |= word;
    if ((any & 0x77777777) == 0) bytes[i] = 0;
    top = max(top, MX ? bytes[i] : bytes[i] & 0x7F);
  }
  const RowScale scale(largest_in_block(top));
  if (threadIdx.x == 0) args.scales[blockIdx.x] = scale.value * global_scale;

  UNROLL for (int i = 0; i < TURNS; ++i) {
    const int block = i * THREADS + threadIdx.x;
    if (block >= BLOCKS) continue;
    const Table table(scale.step(bytes[i]));
    uint4* to = args.data + WORDS / 2 * (i64(blockIdx.x) * BLOCKS + block);
    UNROLL for (int j = 0; j < WORDS / 2; ++j) to[j] = table.look_up(words[i][2 * j], words[i][2 * j + 1]);
  }
}
