// Where linears that share an input put their results.
//
// Macros: PARTS (the weights), GATED (they are up and gate), RESIDUAL, WIDE (results are float32).
#pragma once
#include "weight.cuh"

constexpr int OUTPUTS = GATED ? 1 : PARTS;

struct Output {
  void* values;  // [tokens, n]
  i64 n;

  INLINE void store(i64 token, int row, float value) const {
    if (WIDE) {
      ((float*)values)[token * n + row] = value;
    } else {
      ((u16*)values)[token * n + row] = narrow<HALF>(value);
    }
  }
};

struct Residual {
  const u16* values;  // [tokens, n]
  i64 stride;

  INLINE float at(i64 token, int row) const {
    return RESIDUAL ? widen<HALF>(values[token * stride + row]) : -0.f;
  }
};

struct Place {
  int output, index;
};

// Finds an index among the outputs' rows, which are counted through in units of UNIT.
template <int UNIT>
INLINE Place locate(const Output (&outputs)[OUTPUTS], int index) {
  Place place = {0, index};
  UNROLL for (int i = 0; i + 1 < OUTPUTS; ++i) {
    const int count = ceil_div(outputs[i].n, UNIT);
    if (place.output == i && place.index >= count) place = {i + 1, place.index - count};
  }
  return place;
}
