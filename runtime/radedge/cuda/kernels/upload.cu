#include "view.cuh"

struct alignas(16) Chunk {
    unsigned words[4];
};

// Grid: any, frames. Copies the table of views from pinned memory, and any pixels that are still there.
// Both buffers of pixels are aligned and end on a whole chunk.
extern "C" __global__ void upload(const View* pinned, View* views) {
    __shared__ View view;
    constexpr unsigned WORDS = sizeof(View) / sizeof(i64);
    if (const unsigned i = threadIdx.x; i < WORDS)  // Side by side, they cross the bus as one read.
        reinterpret_cast<i64*>(&view)[i] = reinterpret_cast<const i64*>(pinned + blockIdx.y)[i];
    __syncthreads();
    if (blockIdx.x == 0 && threadIdx.x == 0) views[blockIdx.y] = view;
    const Chunk* source = reinterpret_cast<const Chunk*>(view.upload_from);
    Chunk* target = reinterpret_cast<Chunk*>(view.pixels);
    const i64 chunks = (view.upload_bytes + 15) / 16;
    for (i64 i = blockIdx.x * THREADS + threadIdx.x; i < chunks; i += gridDim.x * THREADS) target[i] = source[i];
}
