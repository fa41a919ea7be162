// From a router's logits to each token's TOP_K experts and their weights. ops/routing.py defines it.
//
// A warp takes a token, and lane l holds experts l, l + 32, ... Their scores become integer keys in
// the same order, of which one instruction finds the warp's largest. Lane j keeps pick j.
//
// Macros: LOGITS and BIAS (their types), HAS_BIAS, SIGMOID (or else softmax), EXPERT_GROUPS,
// TOP_GROUPS, MASKED (the bits of the score that other groups' experts get), NORMALIZE, EPSILON,
// FACTOR, WARPS.
#include "routing.cuh"

constexpr int HELD = ceil_div(EXPERTS, 32), GROUP_SIZE = EXPERTS / EXPERT_GROUPS;
constexpr bool BY_LOGITS = !HAS_BIAS && EXPERT_GROUPS == 1;
// Of equal keys the lower expert wins, so its rank counts down. A 16-bit logit leaves room for the
// rank in its key, which saves a second reduction for each pick.
constexpr u32 FIRST_RANK = 1023;
constexpr bool RANKED_KEYS = BY_LOGITS && Type::LOGITS != Type::float32;
static_assert(EXPERTS <= FIRST_RANK + 1 && TOP_K <= 32 && EXPERT_GROUPS <= 32);

struct Arguments {
  const void* logits;  // [tokens, EXPERTS]
  i64 stride, tokens;
  const void* bias;  // [EXPERTS]
  void* weights;     // [tokens, TOP_K]
  ID* ids;
};

using Keys = u32[HELD];
constexpr u32 NO_KEY = 0, SIGN = 1u << 31;  // below the key of any number

INLINE u32 lane_index() { return threadIdx.x % 32; }
INLINE u32 own_expert(int i) { return 32 * i + lane_index(); }
INLINE bool holds(int i) { return EXPERTS % 32 == 0 || own_expert(i) < EXPERTS; }

// As in torch's sort, NaN is the largest and the two zeros are equal.
INLINE u32 key_of(float score) {
  const u32 bits = __float_as_uint(score);
  return score != score ? ~0u : score < 0 ? ~bits : bits | SIGN;
}

INLINE float score_of(u32 key) { return __uint_as_float(key & SIGN ? key ^ SIGN : ~key); }

// As torch computes it on a GPU, since its last bit can decide a pick.
INLINE float exact_sigmoid(float x) { return 1 / (1 + expf(-x)); }

// The sum over the first LANES lanes, in each of them. The others must give zero.
template <int LANES>
INLINE float sum_of_lanes(float value) {
  UNROLL for (int step = 1; step < LANES; step *= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// The sum of a group's two best scores.
INLINE float group_score(const Keys& keys, u32 group) {
  u32 first = NO_KEY, second = NO_KEY;
  UNROLL for (int i = 0; i < HELD; ++i) {
    const u32 key = own_expert(i) / GROUP_SIZE == group ? keys[i] : NO_KEY;
    second = max(second, min(first, key));
    first = max(first, key);
  }
  const u32 best = __reduce_max_sync(~0u, first);
  const u32 next = __reduce_max_sync(~0u, first == best ? second : first);
  const bool twice = __popc(__ballot_sync(~0u, first == best)) > 1;
  return score_of(best) + score_of(twice ? best : next);
}

// Masks the experts outside the best groups. Lane g counts the groups that beat group g.
INLINE void mask_groups(Keys& keys) {
  const u32 lane = lane_index();
  u32 groups[EXPERT_GROUPS], own = NO_KEY, better = 0;
  UNROLL for (u32 g = 0; g < EXPERT_GROUPS; ++g) {
    groups[g] = key_of(group_score(keys, g));
    if (g == lane) own = groups[g];
  }
  UNROLL for (u32 g = 0; g < EXPERT_GROUPS; ++g) better += g < lane ? groups[g] >= own : groups[g] > own;
  const u32 kept = __ballot_sync(~0u, better < TOP_GROUPS);
  UNROLL for (int i = 0; i < HELD; ++i) {
    if (holds(i) && !(kept >> own_expert(i) / GROUP_SIZE & 1)) keys[i] = key_of(__uint_as_float(MASKED));
  }
}

// Returns the best expert, and takes its key away.
INLINE u32 take_best(Keys& keys) {
  u32 best = NO_KEY;
  UNROLL for (u32 key : keys) best = max(best, key);
  best = __reduce_max_sync(~0u, best);
  u32 rank = best & FIRST_RANK;
  if (!RANKED_KEYS) {
    rank = 0;
    UNROLL for (int i = HELD - 1; i >= 0; --i) rank = keys[i] == best ? FIRST_RANK - own_expert(i) : rank;
    rank = __reduce_max_sync(~0u, rank);
  }
  UNROLL for (int i = 0; i < HELD; ++i) {
    if (RANKED_KEYS ? keys[i] == best : FIRST_RANK - own_expert(i) == rank) keys[i] = NO_KEY;
  }
  return FIRST_RANK - rank;
}

// The weight of the lane's pick, given its logit.
INLINE float weight_of(float logit, const float (&logits)[HELD]) {
  const float largest = __uint_as_float(__shfl_sync(~0u, __float_as_uint(logit), 0));
  // The score is `term / whole`.
  const float term = SIGMOID ? exact_sigmoid(logit) : expf(logit - largest);
  float whole = 1;
  if (!SIGMOID && (!NORMALIZE || EPSILON != 0)) {
    float terms = 0;
    UNROLL for (int i = 0; i < HELD; ++i) terms += holds(i) ? expf(logits[i] - largest) : 0;
    whole = sum_of_lanes<32>(terms);
  }
  if (NORMALIZE) whole = sum_of_lanes<TOP_K>(lane_index() < TOP_K ? term : 0) + float(EPSILON) * whole;
  return term / whole * float(FACTOR);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) route(const Arguments args) {
  const u32 lane = lane_index();
  const i64 token = i64(blockIdx.x) * WARPS + warp_index(), row = token * args.stride;
  let_next_kernel_start();
  if (HAS_BIAS) {  // nothing has read it since the last token
    const int offset = min(32 * lane, EXPERTS - 1u) * (Type::BIAS == Type::float32 ? 4 : 2);
    prefetch_into_l2((const u8*)args.bias + offset);
  }
  wait_for_inputs();
  if (token >= args.tokens) return;

  float logits[HELD], biases[HELD];
  UNROLL for (int i = 0; i < HELD; ++i) {
    logits[i] = holds(i) ? read<Type::LOGITS>(args.logits, row + own_expert(i)) : 0;
    biases[i] = HAS_BIAS && holds(i) ? read<Type::BIAS>(args.bias, own_expert(i)) : 0;
  }
  Keys keys;
  UNROLL for (int i = 0; i < HELD; ++i) {
    u32 key = key_of(BY_LOGITS ? logits[i] : exact_sigmoid(logits[i]) + biases[i]);
    if (RANKED_KEYS) key = key & ~FIRST_RANK | FIRST_RANK - own_expert(i);
    keys[i] = holds(i) ? key : NO_KEY;
  }
  if (EXPERT_GROUPS > 1) mask_groups(keys);

  u32 pick = 0;
  NO_UNROLL for (u32 slot = 0; slot < TOP_K; ++slot) {  // the code is cold, so short is fast
    const u32 best = take_best(keys);
    if (slot == lane) pick = best;
  }
  const float weight = weight_of(read<Type::LOGITS>(args.logits, row + pick), logits);
  if (lane >= TOP_K) return;
  const i64 index = token * TOP_K + lane;
  args.ids[index] = pick;
  if (Type::ROUTING == Type::float32) {
    ((float*)args.weights)[index] = weight;
  } else {
    ((u16*)args.weights)[index] = narrow<Type::ROUTING == Type::float16>(weight);
  }
}
