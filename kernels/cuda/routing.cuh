// A router's picks.
//
// Macros: EXPERTS, TOP_K, ID (the type of expert ids), ROUTING (the weights': float32, bfloat16 or
// float16).
#pragma once
#include "ptx.cuh"

enum class Type { float32, bfloat16, float16 };

INLINE bool is_expert(ID id) { return id >= 0 && id < EXPERTS; }

INLINE float routing_weight(const void* weights, i64 index) {
  if (Type::ROUTING == Type::float32) return ((const float*)weights)[index];
  return widen<Type::ROUTING == Type::float16>(((const u16*)weights)[index]);
}
