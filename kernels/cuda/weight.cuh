// A weight as the kernels receive it, and what they do with a finished sum.
//
// Macros: N, K, TILED (the scales are in 128x4 tiles), ACTIVATION.
#pragma once
#include "decode.cuh"

constexpr int ROW_BYTES = K * BITS / 8;
constexpr int BLOCK_K = SCALES == Scaling::e4m3 ? 16 : SCALES == Scaling::e8m0 ? 32 : 128;
constexpr int BLOCKS = ceil_div(K, BLOCK_K);  // scales in a row
constexpr bool HAS_BLOCK_SCALES = SCALES != Scaling::row && SCALES != Scaling::none;

// Strides are in bytes, and zero along an axis that the tensor lacks. An absent tensor is null.
struct Strided {
  const u8* base;
  i64 expert_stride, row_stride;

  INLINE const u8* at(int expert, int row) const {
    return base + expert * expert_stride + row * row_stride;
  }
};

struct Weight {
  Strided data, scale, global_scale, bias;

  // A row's first scale. `scale_offset` leads to the others.
  INLINE const u8* scales(int expert, int row) const {
    if (TILED) return scale.at(expert, row / 128) + row % 32 * 16 + row % 128 / 32 * 4;
    return scale.at(expert, SCALES == Scaling::block ? row / 128 : row);
  }

  // Has L2 fetch a row's first columns, with their scales.
  INLINE void prefetch(int row, int count) const {
    prefetch_bytes(data.at(0, row), count * BITS / 8);
    if (TILED || BLOCK_K > 32) return;
    prefetch_bytes(scales(0, row), count / BLOCK_K);
  }
};

INLINE u32 scale_offset(u32 block) {
  if (TILED) return block / 4 * 512 + block % 4;
  return SCALES == Scaling::block ? 4 * block : block;
}

// sum -> output for one row. Make it before the main loop, so that its loads are hidden.
struct Finish {
  float factor = 1, row_scale = 1, bias = 0;

  Finish() = default;
  INLINE Finish(const Weight& w, int expert, int row) {
    if (w.global_scale.base) factor = *(const float*)w.global_scale.at(expert, row);
    if (SCALES == Scaling::row) row_scale = *(const float*)w.scale.at(expert, row);
    if (w.bias.base) bias = widen<HALF>(*(const u16*)w.bias.at(expert, row));
  }
  INLINE float scaled(float sum) const { return sum * (row_scale * factor * (1 << LEFT_OVER)); }
  INLINE float operator()(float sum) const { return scaled(sum) + bias; }
};

// reference.py defines these. Comparisons stand in for fminf and fmaxf, which would drop a NaN.
enum class Activation { none, silu, gelu, gelu_tanh, relu2, swiglu_oss };
constexpr Activation ACTIVATE = Activation::ACTIVATION;

INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

INLINE float activate(float x) {
  switch (ACTIVATE) {
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::gelu:
      return 0.5f * x * (1 + erff(0.70710678f * x));
    case Activation::gelu_tanh:  // (1 + tanh(y)) / 2 = sigmoid(2y)
      return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case Activation::relu2:
      return x < 0 ? 0 : x * x;
    default:
      return x;
  }
}

INLINE float activate(float gate, float up) {
  if (ACTIVATE != Activation::swiglu_oss) return activate(gate) * up;
  constexpr float LIMIT = 7, ALPHA = 1.702f;
  gate = gate > LIMIT ? LIMIT : gate;
  up = up > LIMIT ? LIMIT : up < -LIMIT ? -LIMIT : up;
  return gate * sigmoid(ALPHA * gate) * (up + 1);
}
