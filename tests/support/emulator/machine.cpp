// Runs a kernel's threads as fibers, and checks each of its loads and stores.
//
// A warp runs alone until it reaches a barrier. Even blocks take their warps upwards and odd ones
// downwards, and shared memory starts as NaNs, so a missing barrier gives a wrong result.
#include "machine.h"

#include <link.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <vector>

Index threadIdx, blockIdx, gridDim;

// Bytes that a kernel may touch: the memory of one tensor.
struct Range {
  const char *begin, *end;
  bool holds(const char* at, unsigned long size) const { return begin <= at && at + size <= end; }
};

namespace {

enum class Stop { exchange, barrier, exit };
constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 16;

alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
jmp_buf scheduler, fibers[MOST_THREADS];
int started;
Stop stop;
const char* fault;

Post posts[2][32];  // one set is read while the next is written
int round_parity;

struct Copy {
  void* to;
  int span, group;
  char bytes[16];
};
std::vector<Copy> copies[MOST_THREADS];
int groups[MOST_THREADS];  // that each thread has ended

struct Launch {
  void (*kernel)(const void*);
  const void* arguments;
  Range shared, library;
  const Range* tensors;
  int tensor_count;
} launch;

void pause(Stop why) {
  stop = why;
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

[[noreturn]] void fail(const char* why) {
  fault = why;
  started = 0;  // the fibers are left half way
  _longjmp(scheduler, 1);
}

void fiber() {
  for (;;) {
    pause(Stop::exit);
    launch.kernel(launch.arguments);
  }
}

// Only the first switch to a fiber is by `setcontext`, which costs a system call.
void start(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, STACK_BYTES};
  makecontext(&context, fiber, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread], 1);
}

// Up to its next barrier or its end.
Stop run_warp(int warp) {
  Stop first;
  do {
    for (int lane = 0; lane < 32 && !fault; ++lane) {
      resume(32 * warp + lane);
      if (lane == 0) first = stop;
      if (stop != first && !fault) fault = "the lanes of a warp went different ways";
    }
    round_parity ^= 1;
  } while (first == Stop::exchange && !fault);
  return first;
}

void run_block(int warps) {
  memset(const_cast<char*>(launch.shared.begin), 0xFF, launch.shared.end - launch.shared.begin);
  for (int waiting = warps; waiting && !fault;) {
    waiting = 0;
    for (int i = 0; i < warps; ++i) {
      waiting += run_warp(blockIdx.x % 2 ? warps - 1 - i : i) == Stop::barrier;
    }
    if (waiting % warps && !fault) fault = "only some warps reached a barrier";
  }
}

// The read-only data of the kernel's own library, which holds its constant tables.
int find_constants(dl_phdr_info* library, size_t, void* address) {
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    const auto& segment = library->dlpi_phdr[i];
    const char* begin = (const char*)(library->dlpi_addr + segment.p_vaddr);
    const Range range = {begin, begin + segment.p_memsz};
    if (segment.p_type == PT_LOAD && range.holds((const char*)address, 1)) launch.library = range;
  }
  return 0;
}

}  // namespace

// Returns null, or the fault.
extern "C" const char* run(void (*kernel)(const void*), const void* arguments, int blocks,
                           int threads, const Range* shared, void* constant, const Range* tensors,
                           int tensor_count) {
  launch = {kernel, arguments, *shared, {}, tensors, tensor_count};
  dl_iterate_phdr(find_constants, constant);
  fault = nullptr;
  gridDim.x = blocks;
  for (auto& left_by_a_fault : copies) left_by_a_fault.clear();
  while (started < threads) start(started++);
  for (blockIdx.x = 0; blockIdx.x < unsigned(blocks) && !fault; ++blockIdx.x) run_block(threads / 32);
  if (fault) started = 0;
  return fault;
}

const Post* exchange(const Post& mine) {
  Post* all = posts[round_parity];
  memcpy(all[threadIdx.x % 32], mine, sizeof mine);
  pause(Stop::exchange);
  return all;
}

void __syncthreads() { pause(Stop::barrier); }

void start_copy(void* to, const void* from, int size, int span) {
  check_access(to, span, true);
  if (size && (unsigned long)from % span) fail("a misaligned access");
  if (size) check_access(from, span, false);  // all of it is read, though only `size` bytes are kept
  Copy& copy = copies[threadIdx.x].emplace_back(Copy{to, span, groups[threadIdx.x]});
  memcpy(copy.bytes, from, size);
  memset(to, 0xFF, span);
}

void end_group_of_copies() { ++groups[threadIdx.x]; }

void wait_for_copies(int latest_groups_left) {
  auto& pending = copies[threadIdx.x];
  auto copy = pending.begin();
  for (; copy != pending.end() && copy->group < groups[threadIdx.x] - latest_groups_left; ++copy) {
    memcpy(copy->to, copy->bytes, copy->span);
  }
  pending.erase(pending.begin(), copy);
}

float from_16_bits(unsigned short bits, bool fp16) {
  if (fp16) return __builtin_bit_cast(_Float16, bits);
  return __builtin_bit_cast(float, unsigned(bits) << 16);
}

unsigned short to_16_bits(float value, bool fp16) {
  if (std::isnan(value)) return 0x7FFF;
  if (fp16) return __builtin_bit_cast(unsigned short, _Float16(value));
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

void multiply_tile(float (&top)[2], float (&bottom)[2], const Post& mine, bool fp16) {
  const Post* all = exchange(mine);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const auto element = [&](int line, int k, int word) {
    return from_16_bits(all[4 * line + k % 8 / 2][word] >> k % 2 * 16, fp16);
  };
  for (int k = 0; k < 16; ++k) {
    const float upper = element(g, k, k / 8 * 2), lower = element(g, k, k / 8 * 2 + 1);
    for (int i = 0; i < 2; ++i) {
      const float b = element(2 * t + i, k, 4 + k / 8);
      top[i] += upper * b;
      bottom[i] += lower * b;
    }
  }
}

void check_access(const void* address, unsigned long size, bool writes) {
  const char* at = (const char*)address;
  if (Range{stacks[threadIdx.x], stacks[threadIdx.x] + STACK_BYTES}.holds(at, size)) return;
  const bool is_index = address == &threadIdx || address == &blockIdx || address == &gridDim;
  if (!writes && (is_index || launch.library.holds(at, size))) return;
  if (!writes && Range{(const char*)posts, (const char*)(posts + 2)}.holds(at, size)) return;
  bool allowed = launch.shared.holds(at, size);
  for (int i = 0; i < launch.tensor_count; ++i) allowed |= launch.tensors[i].holds(at, size);
  if (!allowed) fail(writes ? "a store outside every tensor" : "a load outside every tensor");
  if (size <= 16 && (unsigned long)at % size) fail("a misaligned access");
}

// With -fsanitize=kernel-address, GCC calls these before each access.
#define HOOKS(size)                                                                        \
  extern "C" void __asan_load##size##_noabort(void* at) { check_access(at, size, false); } \
  extern "C" void __asan_store##size##_noabort(void* at) { check_access(at, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" void __asan_loadN_noabort(void* at, unsigned long size) { check_access(at, size, false); }
extern "C" void __asan_storeN_noabort(void* at, unsigned long size) { check_access(at, size, true); }
