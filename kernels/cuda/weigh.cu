// out[m] = sum over slots j of weights[m, j] * rows[m, j], without the slots that have no expert.
//
// Macros: N, HALF, THREADS.
#include "routing.cuh"

struct Arguments {
  const u16* rows;  // [tokens, TOP_K, N]
  u16* out;         // [tokens, N]
  const ID* ids;
  const void* weights;
};

extern "C" __global__ void weigh(const Arguments args) {
  const int token = blockIdx.x / ceil_div(N, THREADS);
  const int column = blockIdx.x % ceil_div(N, THREADS) * THREADS + threadIdx.x;
  let_next_kernel_start();
  wait_for_inputs();
  if (column >= N) return;

  float sum = 0;
  UNROLL for (int slot = 0; slot < TOP_K; ++slot) {
    const i64 pair = token * TOP_K + slot;
    const float term = routing_weight(args.weights, pair) * widen<HALF>(args.rows[pair * N + column]);
    sum += is_expert(args.ids[pair]) ? term : 0;
  }
  args.out[i64(token) * N + column] = narrow<HALF>(sum);
}
