// A router's picks, and the paths that a token then takes.
//
// A token has a slot for each path: first its TOP_K picks, then the shared expert, which is cut into
// SHARED experts of the others' width.
//
// Macros: EXPERTS, TOP_K, SHARED, ID (the type of expert ids), ROUTING (the weights': float32,
// bfloat16 or float16).
#pragma once
#include "ptx.cuh"

enum class Type { float32, bfloat16, float16 };

template <Type TYPE>
INLINE float read(const void* values, i64 index) {
  if (TYPE == Type::float32) return ((const float*)values)[index];
  return widen<TYPE == Type::float16>(((const u16*)values)[index]);
}

constexpr int PATHS = TOP_K + SHARED;
constexpr int STACKS = SHARED ? 2 : 1;  // of weights: the routed experts', then the shared one's

INLINE bool is_expert(ID id) { return id >= 0 && id < EXPERTS; }
INLINE bool is_shared(int slot) { return SHARED && slot >= TOP_K; }

struct Path {
  bool shared;  // also the index of its stack
  ID expert;

  INLINE bool exists() const { return shared || is_expert(expert); }
};

INLINE Path path_of(const ID* ids, i64 token, int slot) {
  if (is_shared(slot)) return {true, ID(slot - TOP_K)};
  return {false, ids[token * TOP_K + slot]};
}
