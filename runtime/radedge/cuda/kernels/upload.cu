#include "view.cuh"

struct alignas(16) Chunk {
    unsigned words[4];
};

// Grid: any, frames. Both buffers are aligned and end on a whole chunk.
extern "C" __global__ void upload(const View* views) {
    const View& view = views[blockIdx.y];
    const Chunk* source = reinterpret_cast<const Chunk*>(view.upload_from);
    Chunk* target = reinterpret_cast<Chunk*>(view.pixels);
    const i64 chunks = (view.upload_bytes + 15) / 16;
    for (i64 i = blockIdx.x * THREADS + threadIdx.x; i < chunks; i += gridDim.x * THREADS) target[i] = source[i];
}
