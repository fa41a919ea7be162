// out[m] = sum over slots j of weights[m, j] * down[ids[m, j]](x[m, j]), plus the addends, for few
// tokens.
//
// A block takes ROWS outputs of one token. Its warps share out the slots, SPLITS of them to each,
// and their sums are added in a fixed order.
//
// Macros: SPLITS.
#include "stream.cuh"
#include "weighing.cuh"

constexpr int ROWS = 8 * GROUPS;
static_assert(ROWS <= THREADS, "each row is finished by a thread of its own");

struct Arguments {
  const u16* x;  // [tokens, PATHS, K]
  i64 token_stride, slot_stride;
  u16* out;  // [tokens, N]
  const ID* ids;
  Terms terms;
  Weight down[STACKS];
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    combine(const __grid_constant__ Arguments args) {
  const int warp = warp_index(), g = threadIdx.x % 32 / 4;
  const int first_row = blockIdx.x % ceil_div(N, ROWS) * ROWS;
  const i64 token = blockIdx.x / ceil_div(N, ROWS);

  let_next_kernel_start();
  wait_for_inputs();

  const Ending end(args.terms, token, min(first_row + int(threadIdx.x % ROWS), N - 1));
  float totals[GROUPS] = {};  // meaningful where t = 0
  NO_UNROLL for (int slot = warp / SPLITS; slot < PATHS; slot += WARPS / SPLITS) {
    const Path path = path_of(args.ids, token, slot);
    if (!path.exists()) continue;
    const float weight = args.terms.weight(token, slot);
    const Weight& down = args.down[path.shared];
    Cursor cursor;
    Finish finish[GROUPS];
    UNROLL for (int group = 0; group < GROUPS; ++group) {
      const int row = min(first_row + 8 * group + g, N - 1);
      cursor.set_row(group, down, path.expert, row);
      finish[group] = Finish(down, path.expert, row);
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
  const int row = threadIdx.x;
  if (row >= ROWS || first_row + row >= N) return;
  float sum = 0;
  UNROLL for (auto& from : partial) sum += from[row];
  args.out[token * N + first_row + row] = end(sum);
}
