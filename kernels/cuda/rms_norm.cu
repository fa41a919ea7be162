// An RMSNorm as a launch of its own, for more tokens than fused.cu can repeat it for. A block takes one.
//
// Macros: ARRANGED (the result is in the order of arrange.cu).
#include "norm.cuh"
#include "partners.cuh"

struct Arguments {
  const u16* x;  // [tokens, K]
  i64 x_stride;
  Norm norm;
  uint4* out;  // [tokens, K]
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) rms_norm(const Arguments args) {
  __shared__ float squares[1][WARPS];
  let_next_kernel_start();
  if (blockIdx.x == 0 && threadIdx.x == 0) prefetch_bytes((const u8*)args.norm.weight, 2 * K);
  wait_for_inputs();
  uint4* out = args.out + i64(blockIdx.x) * VECTORS;
  const auto store = [&](int, int v, const uint4& vector) {
    if (ARRANGED) {
      UNROLL for (int i = 0; i < 4; ++i) ((u32*)&out[v / 4 * 4 + i])[v % 4] = partners(vector, i);
    } else {
      out[v] = vector;
    }
  };
  normalize(args.norm, args.x + blockIdx.x * args.x_stride, 0, 1, squares, store);
}
