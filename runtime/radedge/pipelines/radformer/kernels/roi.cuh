// From the global branch's channel sum to the ROI. One block a frame, one thread a row.
#pragma once
#include "common.cuh"

constexpr int HEAT = 7;
constexpr int RUNS = SIDE / 2;  // The most that a row can have.
constexpr int FEW = 5;          // Six straight pieces give a row no more, unless rounding frays a flat one.

// The mask as horizontal runs. Run k of row y is number y * pitch + k, so lower means met first.
struct Run {
    int parent, weight, first, last;
};

// Halving the path as it goes keeps a chain through all 224 rows short.
__device__ inline int root_of(volatile Run* runs, int run) {
    int next = runs[run].parent;
    while (next != run) {
        const int beyond = runs[next].parent;
        if (beyond != next) runs[run].parent = beyond;
        run = next, next = beyond;
    }
    return run;
}

// The lower root always wins, so a component is named after its first run whatever the timing.
__device__ inline void join(Run* runs, int a, int b) {
    while (true) {
        a = root_of(runs, a), b = root_of(runs, b);
        if (a == b || atomicCAS(&runs[max(a, b)].parent, max(a, b), min(a, b)) == max(a, b)) return;
    }
}

// The lowest level with the greatest between-class variance. Every thread takes one level.
__device__ inline int otsu(const int* histogram) {
    __shared__ unsigned best[2];  // In halves, since 64-bit atomics on shared memory take turns.
    __shared__ int threshold;
    const int level = threadIdx.x;
    if (level == 0) best[0] = best[1] = 0, threshold = 255;
    __syncthreads();
    int below = 0, below_sum = 0, sum = 0;
#pragma unroll 16
    for (int i = 0; i < 256; ++i) {
        sum += i * histogram[i];
        if (i <= level) below += histogram[i], below_sum = sum;
    }
    const double gap = double(i64(sum) * below - i64(AREA) * below_sum), sizes = double(i64(below) * (AREA - below));
    // Doubles that are not negative sort as their bits do.
    const unsigned long long variance = sizes > 0 ? __double_as_longlong(gap * gap / sizes) : 0;
    const unsigned high = variance >> 32, low = variance;
    atomicMax(&best[0], high);
    __syncthreads();
    if (high == best[0]) atomicMax(&best[1], low);
    __syncthreads();
    if (high == best[0] && low == best[1]) atomicMin(&threshold, level);
    __syncthreads();
    return threshold;
}

// This thread's row of the enlarged heat map, in strips, so that their loads overlap.
constexpr int STRIP = 16;
template <class Take> __device__ inline void each_strip(const float (*wide)[SIDE], Blend blend, Take take) {
#pragma unroll 1
    for (int from = 0; from < SIDE && threadIdx.x < SIDE; from += STRIP) {
        int levels[STRIP];
        // Clamped, so that an overflowed network cannot index outside the histogram.
#pragma unroll
        for (int i = 0; i < STRIP; ++i)
            levels[i] = fminf(fmaxf(mix(wide[blend.low][from + i], wide[blend.high][from + i], blend.fraction), 0.0f), 255.0f);
        take(from, levels);
    }
}

// Grid: frames. The mask is what reaches `weak` and is connected to a pixel that reaches `strong`;
// a negative `strong` asks for Otsu's level instead.
extern "C" __global__ void find_roi(const float* channel_sums, int paper, int weak, int strong, Run* scratch,
                                    float* heat_maps, Roi* rois) {
    await_previous();
    static_assert(THREADS == 256 && THREADS >= SIDE, "a thread for each level and each row");
    __shared__ float heat[HEAT * HEAT], wide[HEAT][SIDE];
    __shared__ int histogram[256], counts[SIDE], most_runs;
    __shared__ Run few_runs[SIDE * FEW];
    __shared__ unsigned largest;
    __shared__ Box box;
    const int y = threadIdx.x;
    const float* sums = channel_sums + blockIdx.x * HEAT * HEAT;

    histogram[y] = 0;
    if (y == 0) largest = most_runs = 0, box = {SIDE, SIDE, -1, -1};
    if (y < HEAT * HEAT) {
        float least = sums[0], most = sums[0];
        for (int i = 1; i < HEAT * HEAT; ++i) least = fminf(least, sums[i]), most = fmaxf(most, sums[i]);
        const float divisor = paper ? most - least : most;
        heat[y] = divisor == 0.0f ? 0.0f : 255.0f * (sums[y] - least) / divisor;
        heat_maps[blockIdx.x * HEAT * HEAT + y] = heat[y];
    }
    __syncthreads();
    const Blend blend = blend_at(min(y, SIDE - 1), HEAT);
    if (y < SIDE) {
        for (int row = 0; row < HEAT; ++row)
            wide[row][y] = mix(heat[row * HEAT + blend.low], heat[row * HEAT + blend.high], blend.fraction);
    }
    __syncthreads();

    int threshold = strong;
    if (strong < 0) {
        each_strip(wide, blend, [&](int, const int (&levels)[STRIP]) {
            for (const int level : levels) atomicAdd(&histogram[level], 1);
        });
        __syncthreads();
        threshold = otsu(histogram);
        weak = strong = threshold + 1;
    }

    // Following parents is all waiting, so the runs stay in shared memory if they fit.
    Run* runs = few_runs;
    int pitch = FEW, count;
    while (true) {
        // A bit for each pixel, so that only a run's ends take a branch. Weights count the strong pixels.
        int start = count = 0, weight = 0, weight_at_start = 0;
        unsigned open = 0;
        auto extend = [&](int from, const int (&levels)[STRIP]) {
            unsigned weaks = 0, strongs = 0;
#pragma unroll
            for (int i = 0; i < STRIP; ++i) weaks |= unsigned(levels[i] >= weak) << i, strongs |= unsigned(levels[i] >= strong) << i;
            const unsigned within = (1u << (from + STRIP < SIDE ? STRIP : STRIP + 1)) - 1;
            for (unsigned ends = (weaks ^ (weaks << 1 | open)) & within; ends; ends &= ends - 1) {
                const unsigned before = ~ends & (ends - 1);
                const int x = from + __popc(before), so_far = weight + __popc(strongs & before);
                if ((open ^= 1)) start = x, weight_at_start = so_far;
                else if (const int run = y * pitch + count; count++ < pitch) runs[run] = {run, so_far - weight_at_start, start, x - 1};
            }
            weight += __popc(strongs);
        };
        each_strip(wide, blend, extend);
        if (y < SIDE) counts[y] = count;
        if (count > pitch) atomicMax(&most_runs, count);
        __syncthreads();
        if (most_runs <= pitch) break;
        runs = scratch + blockIdx.x * SIDE * RUNS, pitch = RUNS;
    }
    const int begin = y * pitch, end = begin + count;
    for (int run = begin; run < end && y > 0; ++run) {
        for (int above = begin - pitch; above < begin - pitch + counts[y - 1]; ++above) {
            if (runs[above].first <= runs[run].last + 1 && runs[run].first <= runs[above].last + 1) join(runs, run, above);
        }
    }
    __syncthreads();
    for (int run = begin; run < end; ++run) {
        const int root = root_of(runs, run);
        if (root != run) atomicAdd(&runs[root].weight, runs[run].weight);
    }
    __syncthreads();
    // A size and a run's number each fit 16 bits: the greatest key is the largest component met first.
    const volatile Run* summed = runs;
    auto key_of = [&](int root) { return unsigned(summed[root].weight) << 16 | (0xFFFF - root); };
    for (int run = begin; run < end; ++run) {
        if (root_of(runs, run) == run) atomicMax(&largest, key_of(run));
    }
    __syncthreads();
    for (int run = begin; run < end; ++run) {
        const int root = root_of(runs, run);
        if (paper ? summed[root].weight > 0 : key_of(root) == largest) {
            atomicMin(&box.x0, runs[run].first), atomicMax(&box.x1, runs[run].last);
            atomicMin(&box.y0, y), atomicMax(&box.y1, y);
        }
    }
    __syncthreads();
    if (y == 0) {
        // The release loses the last row and column, and gives up on an axis that is then empty.
        Box found = {box.x0, box.y0, box.x1 + paper, box.y1 + paper};
        if (found.x1 <= found.x0) found.x0 = 0, found.x1 = SIDE;
        if (found.y1 <= found.y0) found.y0 = 0, found.y1 = SIDE;
        rois[blockIdx.x] = {found, threshold};
    }
}
