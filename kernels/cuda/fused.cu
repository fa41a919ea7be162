// Linears that share an input, with their neighbours, for few tokens. ops/fused_linear.py defines it.
//
// The outputs' columns are counted through as if the weights were one of N rows. Each lane has its
// own row pointers, so nothing is concatenated or padded. Blocks and warps divide as in project.cu.
//
// Macros: TOKENS (the most), NORM, PREFETCH (columns of each row, while the last kernel still runs).
#include "norm.cuh"
#include "outputs.cuh"
#include "split_k.cuh"

static_assert(!(NORM && STAGED));

struct Arguments {
  const u16* x;  // [tokens, K]
  i64 x_stride, tokens;
  Norm norm;
  uint4* normalized;  // [tokens, K], or null if nothing else reads them
  Residual residual;
  Output outputs[OUTPUTS];
  Matrices weights[OUTPUTS];
};

INLINE Place place_of(const Arguments& args, int row) {
  return locate<1>(args.outputs, min(row, N - 1));
}

INLINE void prefetch(const Arguments& args, int first_row) {
  if (NORM && blockIdx.x == 0 && threadIdx.x == 0) prefetch_bytes((const u8*)args.norm.weight, 2 * K);
  if (PREFETCH == 0 || threadIdx.x >= ROWS * MATRICES) return;
  const Place place = place_of(args, first_row + own_row());
  args.weights[place.output][threadIdx.x / ROWS].prefetch(place.index, PREFETCH);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    fused(const __grid_constant__ Arguments args) {
  // Padded by one vector, the tokens start in different banks.
  __shared__ uint4 normalized[NORM ? TOKENS : 1][NORM ? VECTORS + 1 : 1];
  __shared__ float squares[TOKENS][WARPS];
  __shared__ Partials<TOKENS> partials;
  const int warp = warp_index(), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_row = blockIdx.x * ROWS, tokens = TOKENS <= 2 ? TOKENS : args.tokens;
  let_next_kernel_start();
  prefetch(args, first_row);

  Cursor cursor;
  UNROLL for (int group = 0; group < GROUPS; ++group) {
    const Place place = place_of(args, first_row + group / MATRICES * 8 + g);
    cursor.set_row(group, args.weights[place.output][group % MATRICES], 0, place.index);
  }
  UNROLL for (int tile = 0; tile < TOKEN_TILES; ++tile) {
    const int token = min(8 * tile + g, tokens - 1);
    cursor.x[tile] = NORM ? (const u16*)normalized[token] : args.x + token * args.x_stride;
    cursor.has_token[tile] = 8 * tile + g < tokens;
  }
  wait_for_inputs();

  const Place place = place_of(args, first_row + own_row());
  const Finisher finish(args.weights[place.output], 0, place.index);
  // That of the first token which this thread finishes, loaded now so that nothing waits for it.
  const int first_token = min(int(threadIdx.x) / ROWS, tokens - 1);
  const float first_residual = args.residual.at(first_token, place.index);
  if constexpr (NORM) {  // every block normalizes all of x for itself
    const auto store = [&](int token, int v, const uint4& vector) {
      normalized[token][v] = vector;
      if (args.normalized && blockIdx.x == 0 && token < tokens) args.normalized[token * VECTORS + v] = vector;
    };
    normalize(args.norm, args.x, args.x_stride, tokens, squares, store);
    __syncthreads();
  }
  Sums sums = {};
  accumulate<WARPS>(sums, cursor, warp, {&partials[warp].stage, args.x, args.x_stride, tokens});
  share(partials, sums, warp, g, t, tokens);
  for_own_tokens(first_row, tokens, [&](int token) {
    const float residual = token == first_token ? first_residual : args.residual.at(token, place.index);
    args.outputs[place.output].store(token, place.index, finish(partials, token) + residual);
  });
}
