// The PTX instructions that the kernels use, by name. NVRTC has no standard library.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// The compiler can tell that a shuffled value is the same in all lanes, and so are branches on it.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }
INLINE int warp_index() { return uniform(threadIdx.x / 32); }

// Byte i of the result is the byte of {b, a} that nibble i of `selector` names, a's being 0-3.
// With the nibble's top bit set, it is that byte's sign bit eight times over.
INLINE u32 permute(u32 a, u32 b, u32 selector) {
  u32 r;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(selector));
  return r;
}

// Takes the bits of `mask` from a, and the others from b.
INLINE u32 select_bits(u32 mask, u32 a, u32 b) {
  u32 r;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(r) : "r"(mask), "r"(a), "r"(b));
  return r;
}

// One half of a pair of 16-bit values, in both halves. As an operand of a multiply it is free.
INLINE u32 broadcast(u32 pair, bool upper) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(upper ? high : low));
  return pair;
}

// The 16-bit floats, as raw bits. FP16 chooses between fp16 and bf16.

template <bool FP16>
INLINE u32 multiply_pairs(u32 a, u32 b) {
  u32 r;
  if (FP16) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  } else {  // Ampere has no bf16 multiply; adding -0 changes nothing.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(0x80008000u));
  }
  return r;
}

template <bool FP16>
INLINE float widen(u16 bits) {
  float r = __uint_as_float(u32(bits) << 16);
  if (FP16) asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(bits));
  return r;
}

template <bool FP16>
INLINE u16 narrow(float value) {
  u16 r;
  if (FP16) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(value));
  } else {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(value));
  }
  return r;
}

template <bool FP16>
INLINE u32 narrow_pair(float low, float high) {
  u32 r;
  if (FP16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  }
  return r;
}

// Two E4M3 bytes, rounded to nearest. From sm89 on.
INLINE u32 narrow_to_e4m3(float low, float high) {
  u16 r;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(r) : "f"(high), "f"(low));
  return r;
}

// c[16, 8] += a[16, 16] b[16, 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a0, a2: row g      a1, a3: row g + 8      b0, b1: column g
//   a0, a1, b0: k = 2t, 2t + 1                a2, a3, b1: k = 2t + 8, 2t + 9
//   top: row g         bottom: row g + 8      both at columns 2t, 2t + 1
#define MMA_M16N8K16(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "              \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
      : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])              \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

template <bool FP16>
INLINE void mma(float (&top)[2], float (&bottom)[2], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if (FP16) {
    MMA_M16N8K16("f16");
  } else {
    MMA_M16N8K16("bf16");
  }
}

// Loads of data that is read once, and so bypasses L1. They are not `.nc`: the assembler may move
// such a load above `wait_for_inputs`.

INLINE void stream_16_bytes(u32* to, const u8* from) {
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from));
}

INLINE void stream_8_bytes(u32* to, const u8* from) {
  asm volatile("ld.global.L2::256B.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
}

// Starts to bring the 128-byte line of an address into L2.
INLINE void prefetch_into_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The shared memory that the launch asked for.
template <typename Layout>
INLINE Layout& dynamic_shared() {
  extern __shared__ __align__(128) u8 dynamic_bytes[];
  return *(Layout*)dynamic_bytes;
}

// Each starts a copy to shared memory, or of zeros if not `real`. A thread waits only for its own.

INLINE void copy_16_bytes(uint4& to, const void* from, bool real) {
  const u32 address = shared_address(&to), size = real ? 16 : 0;
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
}

// Past L1. Only a barrier orders it with ordinary accesses, so the compiler may move those across it.
INLINE void stream_to_shared(uint4& to, const void* from, bool real) {
  const u32 address = shared_address(&to), size = real ? 16 : 0;
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size));
}

// The first `size` bytes of a word, and zeros for the rest. Ordered as the last one.
INLINE void copy_word(u32& to, const void* from, u32 size) {
  const u32 address = shared_address(&to);
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(size));
}

INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
INLINE void end_group_of_copies() { asm volatile("cp.async.commit_group;"); }

template <int LATEST>
INLINE void wait_for_all_groups_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}

// Flags between blocks.

INLINE void store_release(u64* to, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

INLINE u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

// Programmatic dependent launch lets a kernel start while the one before it still runs. Until
// `wait_for_inputs` it may not read or write anything, as even the weights may be being written.
// It may prefetch into L2, which every write passes through.

// Of these bytes, the whole units of 16. It is TMA's, which every GPU with such launches has.
INLINE void prefetch_bytes(const u8* from, u32 size) {
#if PDL
  const u64 begin = (u64(from) + 15) / 16 * 16, end = (u64(from) + size) / 16 * 16;
  if (begin < end) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(begin), "r"(u32(end - begin)));
  }
#endif
}

INLINE void let_next_kernel_start() {
#if PDL
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_inputs() {
#if PDL
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
