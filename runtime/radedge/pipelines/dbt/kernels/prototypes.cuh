// Which prototypes a crop looks like most, and where.
#pragma once
#include "resample.cuh"

constexpr int MAP_SIDE = 7, CELLS = MAP_SIDE * MAP_SIDE;
constexpr int FIRST_IN_BOX = 47667;  // _FIRST_IN_BOX in host_steps.py.

__device__ inline float best_of(const float* map) {
    float best = __int_as_float(0xff800000);  // fmaxf passes over NaN, so the ranks are always a permutation.
    for (int cell = 0; cell < CELLS; ++cell) best = fmaxf(best, map[cell]);
    return best;
}

// Grid: prototypes / THREADS, crops. A prototype's rank is the number that beat it.
extern "C" __global__ void rank_prototypes(const float* all_maps, int count, int ranked, int* ids) {
    __shared__ float others[THREADS];
    const float* maps = all_maps + i64(blockIdx.y) * count * CELLS;
    const int id = blockIdx.x * THREADS + threadIdx.x;
    const float own = best_of(maps + min(id, count - 1) * CELLS);
    int rank = 0;
    for (int first = 0; first < count; first += THREADS) {
        others[threadIdx.x] = best_of(maps + min(first + int(threadIdx.x), count - 1) * CELLS);
        __syncthreads();
        for (int i = 0; i < min(count - first, THREADS); ++i) rank += others[i] > own || (others[i] == own && first + i < id);
        __syncthreads();
    }
    if (id < count && rank < ranked) ids[blockIdx.y * ranked + rank] = id;
}

// OpenCV's bicubic at one of SIDE positions along MAP_SIDE cells.
struct Bicubic {
    int cells[4];
    float weights[4];

    __device__ float of(const float* values, int stride, float less) const {
        auto tap = [&](int i) { return (values[cells[i] * stride] - less) * weights[i]; };
        return (tap(0) + tap(3)) + (tap(1) + tap(2));
    }
};

__device__ inline Bicubic bicubic_at(int position) {
    const float source = (position + 0.5f) * (float(MAP_SIDE) / SIDE) - 0.5f;
    Bicubic taps;
    for (int i = 0; i < 4; ++i) {
        const int cell = int(floorf(source)) + i - 1;
        const float d = fabsf(cell - source);
        taps.cells[i] = min(max(cell, 0), MAP_SIDE - 1);
        taps.weights[i] = d <= 1 ? (1.25f * d - 2.25f) * d * d + 1 : ((-0.75f * d + 3.75f) * d - 6) * d + 3;
    }
    return taps;
}

// Grid: ranks, crops. The percentile is found a byte at a time, and the large map is never stored.
extern "C" __global__ void box_prototypes(const float* maps, int count, const int* ids, Box* boxes) {
    __shared__ float wide[MAP_SIDE][SIDE];
    __shared__ Bicubic taps[SIDE];
    __shared__ int counts[THREADS];
    __shared__ Box box;
    const int at = blockIdx.y * gridDim.x + blockIdx.x, x = threadIdx.x;
    const float* map = maps + (i64(blockIdx.y) * count + ids[at]) * CELLS;
    float least = map[0];
    bool sound = true;
    for (int cell = 0; cell < CELLS; ++cell) least = fminf(least, map[cell]), sound &= bool(isfinite(map[cell]));
    if (x < SIDE) taps[x] = bicubic_at(x);
    for (int row = 0; row < MAP_SIDE && x < SIDE; ++row)
        wide[row][x] = sound ? taps[x].of(map + row * MAP_SIDE, 1, least) : 0.0f;
    auto key = [&](int y) {  // Sorts as the value does. Adding zero turns −0 into 0.
        const unsigned bits = __float_as_uint(taps[y].of(&wide[0][x], SIDE, 0) + 0.0f);
        return bits >> 31 ? ~bits : bits | 1u << 31;
    };
    if (x == 0) box = {SIDE, SIDE, 0, 0};
    unsigned threshold = 0;
    for (int shift = 24, below = FIRST_IN_BOX; shift >= 0; shift -= 8) {
        counts[x] = 0;
        __syncthreads();
        for (int y = 0; y < SIDE && x < SIDE; ++y) {
            const unsigned digits = (key(y) ^ threshold) >> shift;
            if (digits < 256) atomicAdd(&counts[digits], 1);
        }
        __syncthreads();
        unsigned digit = 0;
        for (; counts[digit] <= below; ++digit) below -= counts[digit];
        threshold |= digit << shift;
        __syncthreads();
    }
    int top = SIDE, bottom = 0;
    for (int y = 0; y < SIDE && x < SIDE; ++y)
        if (key(y) >= threshold) top = min(top, y), bottom = y + 1;
    if (bottom) atomicMin(&box.x0, x), atomicMin(&box.y0, top), atomicMax(&box.x1, x + 1), atomicMax(&box.y1, bottom);
    __syncthreads();
    if (x == 0) boxes[at] = box;
}
