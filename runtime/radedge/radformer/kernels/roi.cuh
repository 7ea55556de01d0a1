// From the global branch's channel sum to the ROI. One block a frame, one thread a row.
#pragma once
#include "common.cuh"

constexpr int HEAT = 7;
constexpr int RUNS = SIDE / 2;  // The most that a row can have.

// The mask as horizontal runs. Run k of row y is number y * RUNS + k, so lower means met first.
struct Runs {
    int parent[SIDE * RUNS];
    int weight[SIDE * RUNS];
    int first[SIDE * RUNS], last[SIDE * RUNS];
};

// Halving the path as it goes keeps a chain through all 224 rows short.
__device__ inline int root_of(volatile int* parent, int run) {
    int next = parent[run];
    while (next != run) {
        const int beyond = parent[next];
        if (beyond != next) parent[run] = beyond;
        run = next, next = beyond;
    }
    return run;
}

// The lower root always wins, so a component is named after its first run whatever the timing.
__device__ inline void join(int* parent, int a, int b) {
    while (true) {
        a = root_of(parent, a), b = root_of(parent, b);
        if (a == b || atomicCAS(&parent[max(a, b)], max(a, b), min(a, b)) == max(a, b)) return;
    }
}

// The lowest level with the greatest between-class variance. Every thread takes one level.
__device__ inline int otsu(const int* histogram) {
    __shared__ unsigned long long best;
    __shared__ int threshold;
    const int level = threadIdx.x;
    if (level == 0) best = 0, threshold = 255;
    __syncthreads();
    int below = 0, below_sum = 0, sum = 0;
    for (int i = 0; i < 256; ++i) {
        sum += i * histogram[i];
        if (i <= level) below += histogram[i], below_sum = sum;
    }
    const double gap = double(i64(sum) * below - i64(AREA) * below_sum), sizes = double(i64(below) * (AREA - below));
    // Doubles that are not negative sort as their bits do.
    const unsigned long long variance = sizes > 0 ? __double_as_longlong(gap * gap / sizes) : 0;
    atomicMax(&best, variance);
    __syncthreads();
    if (variance == best) atomicMin(&threshold, level);
    __syncthreads();
    return threshold;
}

// Grid: frames. The mask is what reaches `weak` and is connected to a pixel that reaches `strong`;
// a negative `strong` asks for Otsu's level instead.
extern "C" __global__ void find_roi(const float* channel_sums, int paper, int weak, int strong, Runs* scratch,
                                    float* heat_maps, Roi* rois) {
    static_assert(THREADS == 256 && THREADS >= SIDE, "a thread for each level and each row");
    __shared__ float heat[HEAT * HEAT], wide[HEAT][SIDE];
    __shared__ int histogram[256], counts[SIDE];
    __shared__ unsigned largest;
    __shared__ Box box;
    const int y = threadIdx.x;
    const float* sums = channel_sums + blockIdx.x * HEAT * HEAT;

    histogram[y] = 0;
    if (y == 0) largest = 0, box = {SIDE, SIDE, -1, -1};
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
    // Clamped, so that an overflowed network cannot index outside the histogram.
    auto level_at = [&](int x) {
        return int(fminf(fmaxf(mix(wide[blend.low][x], wide[blend.high][x], blend.fraction), 0.0f), 255.0f));
    };

    int threshold = strong;
    if (strong < 0) {
        if (y < SIDE) {
            for (int x = 0; x < SIDE; ++x) atomicAdd(&histogram[level_at(x)], 1);
        }
        __syncthreads();
        threshold = otsu(histogram);
        weak = strong = threshold + 1;
    }

    Runs& runs = scratch[blockIdx.x];
    const int begin = y * RUNS;
    int end = begin;
    if (y < SIDE) {
        for (int x = 0, start = 0, weight = 0; x <= SIDE; ++x) {
            const int level = x < SIDE ? level_at(x) : -1;
            weight += level >= strong;
            if (level >= weak) continue;
            if (x > start) {
                runs.parent[end] = end, runs.weight[end] = weight, runs.first[end] = start, runs.last[end] = x - 1;
                ++end;
            }
            start = x + 1, weight = 0;
        }
        counts[y] = end - begin;
    }
    __syncthreads();
    for (int run = begin; run < end && y > 0; ++run) {
        for (int above = begin - RUNS; above < begin - RUNS + counts[y - 1]; ++above) {
            if (runs.first[above] <= runs.last[run] + 1 && runs.first[run] <= runs.last[above] + 1)
                join(runs.parent, run, above);
        }
    }
    __syncthreads();
    for (int run = begin; run < end; ++run) {
        const int root = root_of(runs.parent, run);
        if (root != run) atomicAdd(&runs.weight[root], runs.weight[run]);
    }
    __syncthreads();
    // A size and a run's number each fit 16 bits: the greatest key is the largest component met first.
    const volatile int* weights = runs.weight;
    auto key_of = [&](int root) { return unsigned(weights[root]) << 16 | (0xFFFF - root); };
    for (int run = begin; run < end; ++run) {
        if (root_of(runs.parent, run) == run) atomicMax(&largest, key_of(run));
    }
    __syncthreads();
    for (int run = begin; run < end; ++run) {
        const int root = root_of(runs.parent, run);
        if (paper ? weights[root] > 0 : key_of(root) == largest) {
            atomicMin(&box.x0, runs.first[run]), atomicMax(&box.x1, runs.last[run]);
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
