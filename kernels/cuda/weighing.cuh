// How an MoE block ends: the weight of each path, and what is added to their sum.
#pragma once
#include "routing.cuh"
#include "weight.cuh"

struct Terms {
  const void* weights;  // [tokens, TOP_K]
  // Any of these may be null.
  const u16* shared_output;  // [tokens, N], of a shared expert that is not among the paths
  const u16* shared_logit;   // [tokens]; its sigmoid is the shared expert's weight
  const u16* residual;       // [tokens, N]

  INLINE float weight(i64 token, int slot) const {
    if (!is_shared(slot)) return read<Type::ROUTING>(weights, token * TOP_K + slot);
    return shared_logit ? sigmoid(widen<HALF>(shared_logit[token])) : 1;
  }
};

// The paths' sum -> one output. Make it before they are summed, so that its loads are hidden.
struct Ending {
  static constexpr u16 INFINITE = HALF ? 0x7C00 : 0x7F80;  // whose sigmoid is 1
  u16 shared = 0, logit = INFINITE, residual = 0;

  INLINE Ending(const Terms& terms, i64 token, int column) {
    if (!SHARED && terms.shared_output) shared = terms.shared_output[token * N + column];
    if (!SHARED && terms.shared_logit) logit = terms.shared_logit[token];
    if (terms.residual) residual = terms.residual[token * N + column];
  }

  INLINE u16 operator()(float sum) const {
    if (!SHARED) sum += sigmoid(widen<HALF>(logit)) * widen<HALF>(shared);
    return narrow<HALF>(sum + widen<HALF>(residual));
  }
};
