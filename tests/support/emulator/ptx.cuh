// Stands in for kernels/cuda/ptx.cuh, and for what CUDA itself defines, as the PTX manual has them.
#pragma once
#include "machine.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using uint4 = u32 __attribute__((vector_size(16)));
using uint2 = u32 __attribute__((vector_size(8)));
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define INLINE inline
#define UNROLL
#define NO_UNROLL
#define __expf __builtin_expf
#define __popc __builtin_popcount
#define erff __builtin_erff
#define expf __builtin_expf

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
inline int min(u32 a, int b) { return min<u32>(a, b); }
template <class T> T max(T a, T b) { return a > b ? a : b; }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline u32 __vmaxu2(u32 a, u32 b) { return max<u16>(a, b) | u32(max<u16>(a >> 16, b >> 16)) << 16; }
inline float rsqrtf(float value) { return 1 / __builtin_sqrtf(value); }

inline u32 __shfl_sync(u32, u32 value, int lane, int width = 32) {
  return exchange({value})[threadIdx.x % 32 / width * width + lane][0];
}

inline float __shfl_xor_sync(u32, float value, int mask) {
  return __uint_as_float(exchange({__float_as_uint(value)})[threadIdx.x % 32 ^ mask][0]);
}

inline u32 __ballot_sync(u32, bool vote) {
  const Post* all = exchange({vote});
  u32 votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= all[lane][0] << lane;
  return votes;
}

inline bool __any_sync(u32 lanes, bool vote) { return __ballot_sync(lanes, vote); }
inline void __syncwarp() { exchange({}); }

inline u32 __reduce_max_sync(u32, u32 value) {
  const Post* all = exchange({value});
  for (int lane = 0; lane < 32; ++lane) value = max(value, all[lane][0]);
  return value;
}

inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

inline u32 select_bits(u32 mask, u32 a, u32 b) { return a & mask | b & ~mask; }

inline u32 permute(u32 a, u32 b, u32 selector) {
  u32 r = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const u8 byte = (u64(b) << 32 | a) >> 8 * (selector & 7);
    r |= u32(selector & 8 ? (byte & 0x80 ? 0xFF : 0) : byte) << 8 * i;
  }
  return r;
}

inline u32 broadcast(u32 pair, bool upper) { return u16(pair >> 16 * upper) * 0x10001u; }

template <bool FP16> float widen(u16 bits) { return from_16_bits(bits, FP16); }
template <bool FP16> u16 narrow(float value) { return to_16_bits(value, FP16); }

template <bool FP16>
u32 narrow_pair(float low, float high) {
  return narrow<FP16>(low) | u32(narrow<FP16>(high)) << 16;
}

// It passes each midpoint, and a tie if that leads to an even code.
inline u32 narrow_to_e4m3(float low, float high) {
  const auto size = [](int code) { return code < 8 ? code / 512.f : (8 + code % 8 << code / 8) / 1024.f; };
  const auto nearest = [&](float value) {
    u32 code = value < 0 ? 0x80 : 0;
    value = __builtin_fabsf(value);
    for (int next = 1; next < 0x7F; ++next) {
      const float midpoint = (size(next - 1) + size(next)) / 2;
      code += value > midpoint || (value == midpoint && next % 2 == 0);
    }
    return code;
  };
  return nearest(low) | nearest(high) << 8;
}

template <bool FP16>
u32 multiply_pairs(u32 a, u32 b) {
  return narrow_pair<FP16>(widen<FP16>(a) * widen<FP16>(b), widen<FP16>(a >> 16) * widen<FP16>(b >> 16));
}

template <bool FP16>
void mma(float (&top)[2], float (&bottom)[2], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  multiply_tile(top, bottom, {a0, a1, a2, a3, b0, b1}, FP16);
}

inline void stream_bytes(u32* to, const u8* from, int size) {
  check_access(from, size, false);
  __builtin_memcpy(to, from, size);
}
inline void stream_16_bytes(u32* to, const u8* from) { stream_bytes(to, from, 16); }
inline void stream_8_bytes(u32* to, const u8* from) { stream_bytes(to, from, 8); }

#ifdef SHARED_BYTES
__shared__ __align__(128) u8 dynamic_bytes[SHARED_BYTES];
template <typename Layout> Layout& dynamic_shared() { return *(Layout*)dynamic_bytes; }
#endif

inline void copy_16_bytes(uint4& to, const void* from, bool real) { start_copy(&to, from, 16 * real, 16); }
inline void stream_to_shared(uint4& to, const void* from, bool real) { copy_16_bytes(to, from, real); }
inline void copy_word(u32& to, const void* from, u32 size) { start_copy(&to, from, size, 4); }
template <int LATEST> void wait_for_all_groups_but() { wait_for_copies(LATEST); }

// Blocks run one after another, so a flag that is awaited is up, and the caches do not exist.
inline void store_release(u64* to, u64 value) { *to = value; }
inline u64 load_acquire(const u64* from) { return *from; }
inline void __stcg(float4* to, float4 value) { *to = value; }
inline float4 __ldcg(const float4* from) { return *from; }

inline void prefetch_bytes(const u8* from, u32 size) {
  if (size) check_access(from, 1, false), check_access(from + size - 1, 1, false);
}
inline void prefetch_into_l2(const void* address) { check_access(address, 1, false); }

inline void let_next_kernel_start() {}
inline void wait_for_inputs() {}
