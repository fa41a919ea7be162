// The RMSNorm of a few tokens, by one block. A thread takes vectors of 8 values.
//
// Macros: K, HALF, WARPS.
#pragma once
#include "ptx.cuh"

constexpr int VECTORS = K / 8;  // of 16 bytes, in a token

struct Norm {
  const uint4* weight;
  float eps, offset;
};

INLINE float element(const uint4& vector, int i) {
  return widen<HALF>(((const u32*)&vector)[i / 2] >> i % 2 * 16);
}

// Calls store(token, vector's index, vector). Tokens from `tokens` on repeat the last one.
// `squares` is in shared memory.
template <int HEIGHT, typename Store>
INLINE void normalize(const Norm& norm, const u16* x, i64 x_stride, int tokens, float (&squares)[HEIGHT][WARPS],
                      Store store) {
  constexpr int STRIDE = 32 * WARPS, TURNS = ceil_div(VECTORS, STRIDE);
  // All loads come first: the weight is seldom in a cache, and would otherwise wait for the barrier.
  uint4 values[HEIGHT][TURNS] = {}, weights[TURNS] = {};
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    const int v = turn * STRIDE + threadIdx.x;
    if (v >= VECTORS) continue;
    weights[turn] = norm.weight[v];
    UNROLL for (int token = 0; token < HEIGHT; ++token) {
      values[token][turn] = ((const uint4*)(x + min(token, tokens - 1) * x_stride))[v];
    }
  }
  UNROLL for (int token = 0; token < HEIGHT; ++token) {
    float sum = 0;
    UNROLL for (const uint4& vector : values[token]) {
      UNROLL for (int i = 0; i < 8; ++i) sum += element(vector, i) * element(vector, i);
    }
    UNROLL for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    if (threadIdx.x % 32 == 0) squares[token][threadIdx.x / 32] = sum;
  }
  __syncthreads();

  UNROLL for (int token = 0; token < HEIGHT; ++token) {
    float total = 0;
    UNROLL for (float sum : squares[token]) total += sum;
    const float factor = rsqrtf(total * (1.f / K) + norm.eps);
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      uint4 vector = values[token][turn];
      const auto scaled = [&](int i) {
        return element(vector, i) * factor * (norm.offset + element(weights[turn], i));
      };
      UNROLL for (int i = 0; i < 4; ++i) {
        ((u32*)&vector)[i] = narrow_pair<HALF>(scaled(2 * i), scaled(2 * i + 1));
      }
      const int v = turn * STRIDE + threadIdx.x;
      if (v < VECTORS) store(token, v, vector);
    }
  }
}
