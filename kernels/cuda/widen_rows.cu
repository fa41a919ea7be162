// MXFP4 to FP8 with a scale for each row, for GPUs whose tensor cores take nothing narrower.
//
// A row's largest block scale becomes 2^6, so its largest code, 6, becomes 384 of E4M3's 448. E4M3
// goes down to 2^-9, the code 0.5 at a scale of 2^-8. So a weight is exact unless its block's scale is
// over 2^14 times smaller than that largest one, and else off by at most 2^-15 of the row's largest
// weight. Blocks of zeros do not count, as their scale may be anything.
//
// A block of threads takes one row. Macros: THREADS.
#include "weight.cuh"

constexpr int TOP_EXPONENT = 6, TURNS = ceil_div(BLOCKS, THREADS);

struct Arguments {
  Weight weight;
  uint4* data;    // [experts, N, K]
  float* scales;  // [experts, N]
};

// 2^(byte - 127). Byte 0 is a subnormal, whose top mantissa bit is set.
INLINE float power_of(u32 byte) { return __uint_as_float(max(byte << 23, 1u << 22)); }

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
    return select_bits(0x80808080, permute(codes << 4, codes, 0x5140), permute(low, high, codes & 0x7777));
  }

  INLINE uint4 look_up(u32 first, u32 second) const {
    return uint4{look_up(first), look_up(first >> 16), look_up(second), look_up(second >> 16)};
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) widen_rows(const Arguments args) {
  const int expert = blockIdx.x / N, row = blockIdx.x % N;
  let_next_kernel_start();
  wait_for_inputs();

  u32 words[TURNS][4] = {}, bytes[TURNS] = {}, top = 0;
  UNROLL for (int i = 0; i < TURNS; ++i) {
    const int block = i * THREADS + threadIdx.x;
    if (block >= BLOCKS) continue;
    stream_16_bytes(words[i], args.weight.data.at(expert, row) + 16 * block);
    bytes[i] = args.weight.scales(expert, row)[scale_offset(block)];
  }
  UNROLL for (int i = 0; i < TURNS; ++i) {
    if (((words[i][0] | words[i][1] | words[i][2] | words[i][3]) & 0x77777777) == 0) bytes[i] = 0;
    top = max(top, bytes[i]);
  }
  top = largest_in_block(top);
  if (threadIdx.x == 0) args.scales[blockIdx.x] = power_of(top) / (1 << TOP_EXPONENT);

  UNROLL for (int i = 0; i < TURNS; ++i) {
    const int block = i * THREADS + threadIdx.x;
    if (block >= BLOCKS) continue;
    const Table table(power_of(max(int(bytes[i] - top) + 127 + TOP_EXPONENT, 0)));
    uint4* to = args.data + 2 * (i64(blockIdx.x) * BLOCKS + block);
    UNROLL for (int half = 0; half < 2; ++half) {
      to[half] = table.look_up(words[i][2 * half], words[i][2 * half + 1]);
    }
  }
}
