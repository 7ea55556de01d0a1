// The top visual words of each ranking, and their maps.
#pragma once
#include "common.cuh"

constexpr int RANKINGS = 3;
constexpr int CELLS = 24 * 24;

// NaN goes to the top, where the host will see it.
__device__ inline float sortable(float score) { return score == score ? score : __int_as_float(0x7F800000); }

// Grid: words / WORDS rounded up, RANKINGS, frames. A word's rank is the number of words that beat it,
// which needs no sort. A team of threads counts them, and then the block copies the maps of any top words.
extern "C" __global__ void top_words(const float* word_scores, const float* features, int width, int count, int* ids,
                                     float* weights, float* maps) {
    constexpr int WORDS = 32, TEAM = THREADS / WORDS, HELD = 2048, STRETCH = 32;
    __shared__ float others[HELD];
    __shared__ int ranks[WORDS];
    await_previous();
    const int own = threadIdx.x % WORDS, member = threadIdx.x / WORDS;
    const int word = blockIdx.x * WORDS + own, ranking = blockIdx.z * RANKINGS + blockIdx.y;
    const float* scores = word_scores + i64(ranking) * width;
    const float score = scores[min(word, width - 1)], mine = sortable(score);
    if (member == 0) ranks[own] = word < width ? 0 : count;
    int rank = 0;
    for (int first = 0; first < width; first += HELD) {
        // Nothing is beaten by the NaN that fills the rest.
#pragma unroll
        for (int n = 0; n < HELD / THREADS; ++n) {
            const int i = n * THREADS + threadIdx.x;
            others[i] = first + i < width ? sortable(scores[first + i]) : __int_as_float(0x7FFFFFFF);
        }
        __syncthreads();
        for (int from = member * STRETCH; from < HELD && rank < count; from += TEAM * STRETCH) {
#pragma unroll
            for (int i = 0; i < STRETCH; ++i) {
                const float theirs = others[from + i];
                rank += first + from + i < word ? theirs >= mine : theirs > mine;
            }
        }
        __syncthreads();
    }
    atomicAdd(&ranks[own], rank);
    __syncthreads();
    if (member == 0 && ranks[own] < count) ids[ranking * count + ranks[own]] = word, weights[ranking * count + ranks[own]] = score;
    for (int each = member; each < WORDS; each += TEAM) {
        if (ranks[each] >= count) continue;
        const float* map = features + (i64(blockIdx.z) * width + blockIdx.x * WORDS + each) * CELLS + own;
        float cells[CELLS / WORDS];  // All are loaded before any is stored, so that the loads overlap.
#pragma unroll
        for (int i = 0; i < CELLS / WORDS; ++i) cells[i] = map[i * WORDS];
#pragma unroll
        for (int i = 0; i < CELLS / WORDS; ++i) maps[(i64(ranking) * count + ranks[each]) * CELLS + i * WORDS + own] = cells[i];
    }
}
