// out[m] = sum over slots j of weights[m, j] * down[ids[m, j]](x[m, j]), for few tokens.
//
// A block takes ROWS outputs of one token. Its warps share out the slots, SPLITS of them to each,
// and their sums are added in a fixed order.
//
// Macros: SPLITS.
#include "routing.cuh"
#include "stream.cuh"

constexpr int ROWS = 8 * GROUPS;

struct Arguments {
  const u16* x;  // [tokens, TOP_K, K]
  i64 token_stride, slot_stride;
  u16* out;  // [tokens, N]
  const ID* ids;
  const void* weights;
  Weight down;
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) combine(const Arguments args) {
  const int warp = warp_index(), g = threadIdx.x % 32 / 4;
  const int first_row = blockIdx.x % ceil_div(N, ROWS) * ROWS;
  const i64 token = blockIdx.x / ceil_div(N, ROWS);

  let_next_kernel_start();
  wait_for_inputs();

  float totals[GROUPS] = {};  // meaningful where t = 0
  NO_UNROLL for (int slot = warp / SPLITS; slot < TOP_K; slot += WARPS / SPLITS) {
    const ID id = args.ids[token * TOP_K + slot];
    if (!is_expert(id)) continue;
    const float weight = routing_weight(args.weights, token * TOP_K + slot);
    Cursor cursor;
    Finish finish[GROUPS];
    UNROLL for (int group = 0; group < GROUPS; ++group) {
      const int row = min(first_row + 8 * group + g, N - 1);
      cursor.set_row(group, args.down, id, row);
      finish[group] = Finish(args.down, id, row);
    }
    cursor.x[0] = args.x + token * args.token_stride + slot * args.slot_stride;
    cursor.has_token[0] = g == 0;
    Sums sums = {};
    accumulate<SPLITS>(sums, cursor, warp % SPLITS);
    UNROLL for (int group = 0; group < GROUPS; ++group) {
      const float bias = warp % SPLITS == 0 ? finish[group].bias : 0;
      totals[group] += weight * (finish[group].scaled(sums[0][group][0]) + bias);
    }
  }

  __shared__ float partial[WARPS][ROWS];
  UNROLL for (int group = 0; group < GROUPS; ++group) {
    if (threadIdx.x % 4 == 0) partial[warp][8 * group + g] = totals[group];
  }
  __syncthreads();
  for (int row = threadIdx.x; row < ROWS && first_row + row < N; row += THREADS) {
    float sum = 0;
    UNROLL for (auto& from : partial) sum += from[row];
    args.out[token * N + first_row + row] = narrow<HALF>(sum);
  }
}
