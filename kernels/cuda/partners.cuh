// The order in which decode.cuh gives out FP4 weights, for the activations that they multiply.
#pragma once
#include "ptx.cuh"

// Values i and i + 4 of the eight that go with a word of codes, as pair i of `move_e2m1` has them.
INLINE u32 partners(const uint4& values, int i) {
  const u32* in_order = (const u32*)&values;
  return permute(in_order[i / 2], in_order[i / 2 + 2], i % 2 ? 0x7632 : 0x5410);
}
