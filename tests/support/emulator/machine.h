// What a kernel may ask of the emulated GPU.
#pragma once

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, gridDim;

// Every lane of the warp posts up to 6 words, and sees what all have posted.
using Post = unsigned[6];
const Post* exchange(const Post& mine);

void __syncthreads();

// `size` bytes, and zeros up to `span`. They land only when the thread waits, so an early read is
// wrong, and until then they are NaNs, so a copy over what is still being read is wrong too.
void start_copy(void* to, const void* from, int size, int span);
void end_group_of_copies();
void wait_for_copies(int latest_groups_left = -1);

// mma.sync.m16n8k16. A post is a0 to a3, b0 and b1.
void multiply_tile(float (&top)[2], float (&bottom)[2], const Post& mine, bool fp16);

float from_16_bits(unsigned short bits, bool fp16);
unsigned short to_16_bits(float value, bool fp16);

// Faults unless a kernel may touch these bytes.
void check_access(const void* address, unsigned long size, bool writes);
