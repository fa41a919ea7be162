// From stored codes to the 16-bit operands of the tensor cores, exactly.
//
// A small float's fields, moved to the low end of a wider float's exponent and the high end of its
// mantissa, read as the same number times 2^(small bias - wide bias), subnormals included. One
// multiply by the block's scale then makes up for that factor. The product has at most 6
// significant bits, so it is never rounded.
//
// Macros: BITS, SCALING, HALF (the activations are fp16, not bf16).
#pragma once
#include "ptx.cuh"

enum class Scaling {
  e4m3,   // NVFP4: one E4M3 for 16 columns
  e8m0,   // MX: one power of two for 32 columns
  row,    // one float32 for a row or for the tensor, applied to the finished sum
  block,  // one float32 for 128 x 128, applied to partial sums
  none,   // the weights have the activations' type
};
constexpr Scaling SCALES = Scaling::SCALING;

// fp16 lacks the range of MX scales, so those weights always become bf16.
constexpr bool MMA_HALF = HALF && SCALES != Scaling::e8m0;
constexpr int MANTISSA = MMA_HALF ? 10 : 7, BIAS = MMA_HALF ? 15 : 127;

// Moved codes are 2^DEFICIT too small. The biases of E2M1 and E4M3 are 1 and 7.
constexpr int DEFICIT = BITS == 16 ? 0 : BIAS - (BITS == 4 ? 1 : 7);

// What is left of that for the finished sum. An E4M3 scale, which is under 2^9, has room for a
// factor of only 2^(BIAS - 8). FP8 in fp16 needs no multiply, as its products cannot underflow.
constexpr int LEFT_OVER = SCALES == Scaling::e4m3 ? DEFICIT - (BIAS - 8) : MMA_HALF ? DEFICIT : 0;

__host__ __device__ constexpr u32 both_halves(u32 bits) { return bits * 0x10001u; }
__host__ __device__ constexpr u32 pair_of_powers(int exponent) {
  return both_halves((exponent + BIAS) << MANTISSA);
}

// Moves a word's eight E2M1 codes to the pairs (0, 4), (1, 5), (2, 6) and (3, 7), whose codes are 16
// bits apart already. Logic runs at half the rate of a left shift, so this does the least of it.
//
// A code's sign goes to bit 15 and its other three bits to MANTISSA - 1 and up, which is GAP further
// down than they were. One selection between two shifted words opens that gap for two codes, APART
// nibbles apart so that their bits do not meet. In bf16, with s for a sign and m for the rest:
//
//   word << 8    s...s... ........      selected    s...s..m mm.mmm..
//   word << 2    .......m mm.mmm..      code 1      s......m mm......    and code 0 is 4 bits lower
INLINE void move_e2m1(u32 (&pairs)[4], u32 word) {
  constexpr int GAP = 13 - MANTISSA, APART = MMA_HALF ? 2 : 1;
  constexpr u32 REST = both_halves(7 << (MANTISSA - 1)), FIELDS = both_halves(0x8000) | REST;
  UNROLL for (int i = 0; i < 2; ++i) {
    const int upper = i ? 3 : APART, shift = 12 - 4 * upper;
    const u32 rests = i ? word >> GAP : word << (shift - GAP);
    const u32 selected = select_bits(REST | REST >> 4 * APART, rests, word << shift);
    pairs[upper] = selected & FIELDS;
    pairs[upper - APART] = selected << 4 * APART & FIELDS;
  }
}

// Moves the two E4M3 bytes in one half of `word`. Extending each to 16 bits copies its sign all the
// way up, so that a single shift places both the sign and the rest.
INLINE u32 move_e4m3(u32 word, bool upper) {
  constexpr u32 FIELDS = both_halves(0x8000 | 0x7F << (MANTISSA - 3));
  return permute(word, 0, upper ? 0xB3A2 : 0x9180) << (MANTISSA - 3) & FIELDS;
}

// The multipliers for two E4M3 scales, each times 2^(BIAS - 8).
INLINE u32 e4m3_multipliers(u32 word, bool upper) {
  const u32 moved = move_e4m3(word, upper);  // 2^(BIAS - 7) too small
  if (MMA_HALF) return multiply_pairs<true>(moved, pair_of_powers(15));
  return multiply_pairs<false>(multiply_pairs<false>(moved, pair_of_powers(120)), pair_of_powers(119));
}

// E8M0 byte b needs the multiplier 2^(b - 127 + DEFICIT), whose exponent field is b + DEFICIT. That
// fits up to this byte: a scale of 2 for FP4, and of 128 for FP8. Larger ones, which real weights
// hardly have, take a second multiply.
constexpr u32 LARGEST_E8M0 = 254 - DEFICIT;

INLINE u32 e8m0_multiplier(u32 byte) { return (byte + DEFICIT) * both_halves(1 << 7); }
INLINE u32 e8m0_excess(u32 byte) {
  return (max(byte, LARGEST_E8M0) - LARGEST_E8M0 + 127) * both_halves(1 << 7);
}

// fp16 activations that meet bf16 weights are split in two bf16 terms: 8 bits and the other 3.
constexpr int X_TERMS = HALF && !MMA_HALF ? 2 : 1;

// Term 0 or 1 of a pair of activations.
INLINE u32 term_of(u32 pair, int term) {
  if (X_TERMS == 1) return pair;
  const auto truncated = [](float low, float high) {
    return permute(__float_as_uint(low), __float_as_uint(high), 0x7632);
  };
  const float low = widen<true>(pair), high = widen<true>(pair >> 16);
  const u32 first = truncated(low, high);
  return term == 0 ? first : truncated(low - widen<false>(first), high - widen<false>(first >> 16));
}
