// Hopper's asynchronous instructions, by name: barriers, the copy engine (TMA) and wgmma.
//
// Macros: WGMMA_TEXT and WGMMA_SUMS, the instruction and its accumulator operands. Inline assembly
// cannot loop over operands, so the launcher spells them out.
#pragma once
#include "ptx.cuh"

// A phase ends when `arrivals` threads have arrived and all the bytes announced have landed.
struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // One arrival for the whole warp, after all that its lanes have read and written.
  INLINE void arrive_as_warp() {
    __syncwarp();
    asm volatile(
        "{ .reg .pred elected;\n"
        "elect.sync _|elected, ~0;\n"
        "@elected mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(shared_address(this))
        : "memory");
  }

  INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Only the phase's parity is looked at, and "phase -1" counts as ended.
  INLINE void wait(u32 phase) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra retry; }" ::"r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }
};

// Describes a tensor [matrix, row, column] and the box of it that one copy moves.
struct alignas(64) TensorMap {
  u64 opaque[16];

  INLINE void copy(void* to, int matrix, int row, int column, Barrier& landed) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
        "l"(this), "r"(column), "r"(row), "r"(matrix), "r"(shared_address(&landed))
        : "memory");
  }

  INLINE void prefetch_into_l2(int matrix, int row, int column) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(this),
                 "r"(column), "r"(row), "r"(matrix));
  }

  INLINE void prefetch_self() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

// Lane 8i + r points at row r of matrix i, which is 16 bytes. Lane (g, t) gets word t of each row g.
INLINE void load_matrices(u32 (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// Names a B operand whose rows are 128 bytes of K, swizzled over that width: the address and the
// 1024 bytes from one 8 rows to the next, both in units of 16, and swizzle mode 1.
INLINE u64 b_descriptor(u32 address_in_units) { return 1ull << 62 | 64ull << 32 | address_in_units; }

// sums[64, TOKENS] += a[64, 16] b[16, TOKENS], by four warps. Each holds 16 rows of a and of the
// sums, laid out as for mma.sync: sums[4j + 2h + i] is row g + 8h and column 8j + 2t + i.
INLINE void wgmma(float (&sums)[TOKENS / 2], const u32 (&a)[4], u64 b) {
  asm volatile(WGMMA_TEXT : WGMMA_SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a register's reads and writes across the wgmma calls above.
INLINE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

template <int COUNT>
INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
