// Stretch, OpenCV's CLAHE (clip limit 2, 8×8 tiles) and stretch again.
//
// These kernels only measure the slice. Whoever needs a pixel works it out from the tables, so no
// image is written and no buffer depends on the slice's size. A grid's third axis is the batch's slices.
#pragma once
#include "view.cuh"

constexpr int GRID = 8, TILES = GRID * GRID, LEVELS = 256;
static_assert(LEVELS == THREADS, "a thread serves one level");

struct Span {
    int low, high;
};

// _CONTRAST_BYTES in cuda_steps.py.
struct Contrast {
    Span stored, equalised;
    int counts[TILES][LEVELS];
    u8 tables[TILES][LEVELS];
};

struct Tile {
    int width, height;
};

// If either side does not divide, OpenCV extends both, by as much as a whole 8.
__device__ inline Tile tile_of(const View& v) {
    const int extra = v.width % GRID || v.height % GRID;
    return {v.width / GRID + extra, v.height / GRID + extra};
}

__device__ inline int stored_at(const View& v, int x, int y) {
    return *reinterpret_cast<const unsigned short*>(v.pixels + y * v.row_stride + x * v.column_stride);
}

__device__ inline int stretch(int value, Span span) {
    return 255u * unsigned(value - span.low) / unsigned(max(span.high - span.low, 1));
}

// The two tiles whose centres a position lies between, and the second's share.
struct Between {
    int first, second;
    float share;
};

__device__ inline Between between(int position, int tile_side) {
    const float place = position * (1.0f / tile_side) - 0.5f, first = floorf(place);
    return {max(int(first), 0), min(int(first) + 1, GRID - 1), place - first};
}

__device__ inline int clahe_at(const View& v, const Contrast& c, int x, int y) {
    const Tile tile = tile_of(v);
    const Between across = between(x, tile.width), down = between(y, tile.height);
    const int level = stretch(stored_at(v, x, y), c.stored);
    auto row = [&](int tile_row) {
        return c.tables[tile_row * GRID + across.first][level] * (1.0f - across.share) +
               c.tables[tile_row * GRID + across.second][level] * across.share;
    };
    return min(int(rintf(row(down.first) * (1.0f - down.share) + row(down.second) * down.share)), 255);
}

__device__ inline int equalised_at(const View& v, const Contrast& c, int x, int y) {
    return stretch(clahe_at(v, c, x, y), c.equalised);
}

// Grid: TILES.
extern "C" __global__ void reset_contrast(Contrast* contrasts) {
    Contrast* c = contrasts + blockIdx.z;
    c->counts[blockIdx.x][threadIdx.x] = 0;
    if (blockIdx.x == 0 && threadIdx.x == 0) c->stored = c->equalised = {1 << 16, 0};
}

// Blocks take rows in turn.
template <class Value> __device__ inline void measure(const View& v, Value value_at, Span* span) {
    __shared__ Span block;
    if (int(blockIdx.x) >= v.height) return;
    if (threadIdx.x == 0) block = {1 << 16, 0};
    __syncthreads();
    Span own = {1 << 16, 0};
    for (int y = blockIdx.x; y < v.height; y += gridDim.x)
        for (int x = threadIdx.x; x < v.width; x += THREADS) {
            const int value = value_at(x, y);
            own = {min(own.low, value), max(own.high, value)};
        }
    atomicMin(&block.low, own.low), atomicMax(&block.high, own.high);
    __syncthreads();
    if (threadIdx.x == 0) atomicMin(&span->low, block.low), atomicMax(&span->high, block.high);
}

extern "C" __global__ void measure_stored(const View* views, Contrast* contrasts) {
    const View v = views[blockIdx.z];
    Contrast* c = contrasts + blockIdx.z;
    measure(v, [&](int x, int y) { return stored_at(v, x, y); }, &c->stored);
}

extern "C" __global__ void measure_equalised(const View* views, Contrast* contrasts) {
    const View v = views[blockIdx.z];
    Contrast* c = contrasts + blockIdx.z;
    measure(v, [&](int x, int y) { return clahe_at(v, *c, x, y); }, &c->equalised);
}

// Mirrored about the last pixel, and about the first too if the slice is tiny.
__device__ inline int reflect(int position, int size) {
    if (position < size) return position;
    const int period = max(2 * size - 2, 1);
    return min(position % period, period - position % period);
}

// Grid: any, TILES.
extern "C" __global__ void count_levels(const View* views, Contrast* contrasts) {
    __shared__ int counts[LEVELS];
    const View v = views[blockIdx.z];
    Contrast* c = contrasts + blockIdx.z;
    const Tile tile = tile_of(v);
    const Span span = c->stored;
    const int left = blockIdx.y % GRID * tile.width, top = blockIdx.y / GRID * tile.height;
    counts[threadIdx.x] = 0;
    __syncthreads();
    // Half of a slice is black. Counting runs keeps every thread from queueing at that one level.
    int level = 0, run = 0;
    for (int y = blockIdx.x; y < tile.height; y += gridDim.x)
        for (int x = threadIdx.x; x < tile.width; x += THREADS, ++run) {
            const int next = stretch(stored_at(v, reflect(left + x, v.width), reflect(top + y, v.height)), span);
            if (next != level) atomicAdd(&counts[level], run), level = next, run = 0;
        }
    atomicAdd(&counts[level], run);
    __syncthreads();
    atomicAdd(&c->counts[blockIdx.y][threadIdx.x], counts[threadIdx.x]);
}

// Grid: TILES.
extern "C" __global__ void make_tables(const View* views, Contrast* contrasts) {
    Contrast* c = contrasts + blockIdx.z;
    const Tile tile = tile_of(views[blockIdx.z]);
    const int level = threadIdx.x, area = tile.width * tile.height, limit = max(2 * area / LEVELS, 1);
    int excess = 0, below = 0;
    for (int other = 0; other < LEVELS; ++other) {
        const int count = c->counts[blockIdx.x][other];
        excess += max(count - limit, 0);
        if (other <= level) below += min(count, limit);
    }
    // What was clipped is shared out evenly, and the remainder goes to every step-th level.
    const int remainder = excess % LEVELS, step = LEVELS / max(remainder, 1);
    below += excess / LEVELS * (level + 1) + min(level / step + 1, remainder);
    c->tables[blockIdx.x][level] = min(int(rintf(below * (255.0f / area))), 255);
}
