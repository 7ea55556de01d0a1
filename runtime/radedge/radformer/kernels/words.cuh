// The top visual words of each ranking, and their maps.
#pragma once
#include "common.cuh"

constexpr int RANKINGS = 3;
constexpr int CELLS = 24 * 24;

// NaN goes to the top, where the host will see it.
__device__ inline float sortable(float score) { return score == score ? score : __int_as_float(0x7F800000); }

// Grid: words / THREADS rounded up, RANKINGS, frames. A word's rank is the number of words that
// beat it, which needs no sort and no barrier. Most words are out after the first stretch.
extern "C" __global__ void rank_words(const float* word_scores, int width, int count, int* ids, float* weights) {
    constexpr int STRETCH = 128;
    const int word = blockIdx.x * THREADS + threadIdx.x, ranking = blockIdx.z * RANKINGS + blockIdx.y;
    if (word >= width) return;
    const float* scores = word_scores + i64(ranking) * width;
    const float mine = sortable(scores[word]);
    int rank = 0;
    for (int from = 0; from < width && rank < count; from += STRETCH) {
        const int to = min(from + STRETCH, width);
#pragma unroll 16
        for (int other = from; other < to; ++other) {
            const float theirs = sortable(scores[other]);
            rank += theirs > mine || (theirs == mine && other < word);
        }
    }
    if (rank < count) ids[ranking * count + rank] = word, weights[ranking * count + rank] = scores[word];
}

// Grid: RANKINGS * count, frames.
extern "C" __global__ void gather_maps(const float* features, int width, const int* ids, float* maps) {
    const i64 slot = i64(blockIdx.y) * gridDim.x + blockIdx.x;
    const float* map = features + (i64(blockIdx.y) * width + ids[slot]) * CELLS;
    for (int cell = threadIdx.x; cell < CELLS; cell += THREADS) maps[slot * CELLS + cell] = map[cell];
}
