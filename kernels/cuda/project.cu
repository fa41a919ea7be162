// out[m] = activate(gate(x[m]), up(x[m])) for few tokens. A linear layer is `up` alone.
//
// A block takes ROWS outputs for 8 * TOKEN_TILES tokens, and its warps split K. If ROUTED, it takes
// one (token, slot) pair instead, and applies that slot's expert.
//
// Memory would stand idle from this kernel's last load until `combine` has read the ids. So a block
// may end by prefetching its share of the expert's down projection: DOWN_BYTES of each row.
//
// Macros: ROUTED; optionally DOWN_BYTES and DOWN_ROWS.
#include "routing.cuh"
#include "split_k.cuh"

constexpr int TOKENS = ROUTED ? 1 : 8 * TOKEN_TILES;
constexpr int ROW_BLOCKS = ceil_div(N, ROWS);

struct Arguments {
  const u16* x;  // [tokens, K]
  i64 x_stride;
  u16* out;  // [tokens, N], or [tokens, PATHS, N]
  i64 tokens;
  const ID* ids;
  Matrices weights[STACKS];
#ifdef DOWN_BYTES
  Weight down[STACKS];
#endif
};

// The block prefetches the first BYTES of rows `first` to `end`, and what else goes with a row.
template <int BYTES>
INLINE void prefetch_rows(const Weight& w, int expert, int first, int end) {
  constexpr int LINES = ceil_div(BYTES, 128);
  NO_UNROLL for (int line = first * LINES + threadIdx.x; line < end * LINES; line += THREADS) {
    prefetch_into_l2(w.data.at(expert, line / LINES) + line % LINES * 128);
  }
  NO_UNROLL for (int row = first + threadIdx.x; row < end; row += THREADS) {
    prefetch_into_l2(w.scales(expert, row));
    if (w.global_scale.base) prefetch_into_l2(w.global_scale.at(expert, row));
    if (w.bias.base) prefetch_into_l2(w.bias.at(expert, row));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    project(const __grid_constant__ Arguments args) {
  __shared__ Partials<TOKENS> partials;
  const int warp = warp_index(), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int row_block = blockIdx.x % ROW_BLOCKS, first_row = row_block * ROWS;
  const u32 number = blockIdx.x / ROW_BLOCKS, slot = number % PATHS;  // of the tile, or the pair
  const i64 first_out = i64(number) * TOKENS, first_token = ROUTED ? number / PATHS : first_out;
  const int tokens = ROUTED ? 1 : min(i64(TOKENS), args.tokens - first_token);

  let_next_kernel_start();
  if (is_shared(slot)) {  // which need not wait for the router
    UNROLL for (const Weight& w : args.weights[STACKS - 1]) {
      prefetch_rows<ROW_BYTES>(w, slot - TOP_K, first_row, min(first_row + ROWS, N));
    }
  }
  wait_for_inputs();
  const Path path = ROUTED ? path_of(args.ids, first_token, slot) : Path{};
  if (!path.exists()) return;

  const Matrices& weights = args.weights[path.shared];
  const u16* x = args.x + first_token * args.x_stride;
  Cursor cursor;
  set_rows(cursor, weights, path.expert, first_row, g);
  UNROLL for (int tile = 0; tile < TOKEN_TILES; ++tile) {
    cursor.x[tile] = ROUTED ? x : args.x + (first_token + 8 * tile + g) * args.x_stride;
    cursor.has_token[tile] = 8 * tile + g < tokens;
  }

  const Finisher finish(weights, path.expert, min(first_row + own_row(), N - 1));
  Sums sums = {};
  accumulate<WARPS>(sums, cursor, warp, {&partials[warp].stage, x, args.x_stride, tokens});
#ifdef DOWN_BYTES
  constexpr int SHARE = ceil_div(DOWN_ROWS, ROW_BLOCKS);
  const int first = row_block * SHARE;
  prefetch_rows<DOWN_BYTES>(args.down[path.shared], path.expert, first, min(first + SHARE, DOWN_ROWS));
#endif
  share(partials, sums, warp, g, t, tokens);
  for_own_tokens(first_row, tokens, [&](int token) {
    const float value = finish(partials, token);
    args.out[(first_out + token) * N + first_row + own_row()] = narrow<HALF>(value);
  });
}
