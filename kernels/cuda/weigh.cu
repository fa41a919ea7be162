// out[m] = sum over slots j of weights[m, j] * rows[m, j], without the slots that have no expert,
// plus the addends.
//
// Macros: THREADS.
#include "weighing.cuh"

struct Arguments {
  const u16* rows;  // [tokens, PATHS, N]
  u16* out;         // [tokens, N]
  const ID* ids;
  Terms terms;
};

extern "C" __global__ void weigh(const Arguments args) {
  const i64 token = blockIdx.x / ceil_div(N, THREADS);
  const int column = blockIdx.x % ceil_div(N, THREADS) * THREADS + threadIdx.x;
  let_next_kernel_start();
  wait_for_inputs();
  if (column >= N) return;

  const Ending end(args.terms, token, column);
  float sum = 0;
  UNROLL for (int slot = 0; slot < PATHS; ++slot) {
    const float value = widen<HALF>(args.rows[(token * PATHS + slot) * N + column]);
    const float term = args.terms.weight(token, slot) * value;
    sum += path_of(args.ids, token, slot).exists() ? term : 0;
  }
  args.out[token * N + column] = end(sum);
}
