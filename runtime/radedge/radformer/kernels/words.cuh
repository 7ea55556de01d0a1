// The top visual words of each ranking, and their maps.
#pragma once
#include "common.cuh"

constexpr int RANKINGS = 3;
constexpr int CELLS = 24 * 24;

// NaN goes to the top, where the host will see it.
__device__ inline float sortable(float score) { return score == score ? score : __int_as_float(0x7F800000); }

// Grid: words / WORDS rounded up, RANKINGS, frames. A word's rank is the number of words that beat it,
// which needs no sort. A team of threads counts them, and most words are out after the first stretch.
extern "C" __global__ void rank_words(const float* word_scores, int width, int count, int* ids, float* weights) {
    constexpr int WORDS = 32, STRETCH = 32;
    __shared__ int ranks[WORDS];
    const int own = threadIdx.x % WORDS, member = threadIdx.x / WORDS;
    const int word = blockIdx.x * WORDS + own, ranking = blockIdx.z * RANKINGS + blockIdx.y;
    const float* scores = word_scores + i64(ranking) * width;
    const float mine = sortable(scores[min(word, width - 1)]);
    if (member == 0) ranks[own] = 0;
    __syncthreads();
    int rank = 0;
    for (int from = member * STRETCH; from < width && rank < count; from += THREADS / WORDS * STRETCH) {
#pragma unroll
        for (int i = 0; i < STRETCH; ++i) {
            const int other = from + i;
            const float theirs = sortable(scores[min(other, width - 1)]);
            // With no branch, or each load would wait for the last.
            rank += (other < width) & ((theirs > mine) | ((theirs == mine) & (other < word)));
        }
    }
    atomicAdd(&ranks[own], rank);
    __syncthreads();
    if (member == 0 && word < width && ranks[own] < count) {
        const int slot = ranking * count + ranks[own];
        ids[slot] = word, weights[slot] = scores[word];
    }
}

// Grid: RANKINGS * count, frames.
extern "C" __global__ void gather_maps(const float* features, int width, const int* ids, float* maps) {
    const i64 slot = i64(blockIdx.y) * gridDim.x + blockIdx.x;
    const float* map = features + (i64(blockIdx.y) * width + ids[slot]) * CELLS;
    for (int cell = threadIdx.x; cell < CELLS; cell += THREADS) maps[slot * CELLS + cell] = map[cell];
}
