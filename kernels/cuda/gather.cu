// out[p] = activate(gate[ids[p]](x[p / SLOTS]), up[ids[p]](x[p / SLOTS])) for (token, slot) pairs p,
// reading an expert once for all the pairs that pick it. The down projection is `up` alone.
//
// There are so few pairs that nothing is sorted: each block looks through all the ids. It takes ROWS
// outputs of one expert, and its warps split K. Blocks are numbered by expert if BY_EXPERT, and else
// by pair, of which the first to name an expert does the work. The shared expert has every token,
// so it gets blocks for each TOKENS of them, which come before the others.
//
// Macros: PAIRS (the most ids), SLOTS, BY_EXPERT.
#include "routing.cuh"
#include "split_k.cuh"

constexpr int TOKENS = 8 * TOKEN_TILES;
constexpr int SLICES = SHARED ? SHARED : 1;  // as a divisor

struct Arguments {
  const u16* x;  // [pairs / SLOTS, K]
  i64 x_stride;
  u16* out;  // [pairs, N], where each token has PATHS pairs
  i64 tokens;
  const ID* ids;
  Matrices weights[STACKS];
};

// The pair of the id at `index`.
INLINE u32 pair_of(u32 index) { return index + index / TOP_K * SHARED; }

// The warp lists the pairs that pick `expert`, in order, and counts them.
INLINE int list_pairs(u16 (&list)[PAIRS], const Arguments& args, ID expert) {
  const u32 lane = threadIdx.x % 32, lower_lanes = (1u << lane) - 1;
  ID ids[PAIRS / 32];
  UNROLL for (int i = 0; i < PAIRS / 32; ++i) {
    ids[i] = 32 * i + lane < args.tokens * TOP_K ? args.ids[32 * i + lane] : -1;
  }
  int count = 0;
  UNROLL for (int i = 0; i < PAIRS / 32; ++i) {
    const u32 picks = __ballot_sync(~0u, ids[i] == expert);
    if (ids[i] == expert) list[count + __popc(picks & lower_lanes)] = pair_of(32 * i + lane);
    count += __popc(picks);
  }
  __syncwarp();
  return count;
}

// The same for a shared slot, and up to TOKENS tokens.
INLINE int list_shared_pairs(u16 (&list)[PAIRS], const Arguments& args, int slot, int first_token) {
  const int lane = threadIdx.x % 32, count = min(TOKENS, int(args.tokens) - first_token);
  if (lane < count) list[lane] = (first_token + lane) * PATHS + slot;
  __syncwarp();
  return count;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gather(const __grid_constant__ Arguments args) {
  __shared__ u16 lists[WARPS][PAIRS];
  __shared__ Partials<TOKENS> partials;
  const int warp = warp_index(), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_row = blockIdx.x % ceil_div(N, ROWS) * ROWS;
  const int tiles = ceil_div(args.tokens, TOKENS), owner = blockIdx.x / ceil_div(N, ROWS);
  const int number = owner - SHARED * tiles;
  const bool shared = SHARED && number < 0;

  let_next_kernel_start();
  wait_for_inputs();
  const ID expert = shared ? owner % SLICES : BY_EXPERT ? number : args.ids[number];
  auto& list = lists[warp];
  const int count = shared ? list_shared_pairs(list, args, TOP_K + expert, owner / SLICES * TOKENS)
                           : list_pairs(list, args, expert);
  if (!shared && (!is_expert(expert) || (!BY_EXPERT && list[0] != pair_of(number)))) return;

  const Matrices& weights = args.weights[shared];
  NO_UNROLL for (int first = 0; first < count; first += TOKENS) {
    const int tokens = min(TOKENS, count - first);
    Cursor cursor;
    set_rows(cursor, weights, expert, first_row, g);
    UNROLL for (int tile = 0; tile < TOKEN_TILES; ++tile) {
      cursor.x[tile] = args.x + list[first + min(8 * tile + g, tokens - 1)] / SLOTS * args.x_stride;
      cursor.has_token[tile] = 8 * tile + g < tokens;
    }

    const Finisher finish(weights, expert, min(first_row + own_row(), N - 1));
    Sums sums = {};
    accumulate<WARPS>(sums, cursor, warp);
    if (first) __syncthreads();  // the last turn's partials have been read
    share(partials, sums, warp, g, t, tokens);
    for_own_tokens(first_row, tokens, [&](int token) {
      const float value = finish(partials, token);
      args.out[i64(list[first + token]) * N + first_row + own_row()] = narrow<HALF>(value);
    });
  }
}
