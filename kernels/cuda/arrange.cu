// Puts activations in the order in which pipeline.cu decodes its weights.
//
// Of each 32 columns, lane t decodes word t. Its pair i, columns 8t + i and 8t + i + 4, goes into
// wgmma's operand at the places 8i + 2t and 8i + 2t + 1. Decoding in the natural order instead takes
// 12 logic instructions for a word, and not 7.
//
// Macros: K, THREADS.
#include "partners.cuh"

struct Arguments {
  const u16* x;  // [tokens, K]
  i64 x_stride;
  uint4* out;  // [tokens, K]
  i64 tokens;
};

extern "C" __global__ void arrange(const Arguments args) {
  const i64 stretch = i64(blockIdx.x) * THREADS + threadIdx.x, token = stretch / (K / 32);
  const uint4* from = (const uint4*)(args.x + token * args.x_stride) + stretch % (K / 32) * 4;
  let_next_kernel_start();
  wait_for_inputs();
  if (token >= args.tokens) return;

  const uint4 words[4] = {from[0], from[1], from[2], from[3]};
  UNROLL for (int i = 0; i < 4; ++i) {
    args.out[4 * stretch + i] = {partners(words[0], i), partners(words[1], i),
                                 partners(words[2], i), partners(words[3], i)};
  }
}
