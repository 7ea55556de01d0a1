// The outlines that loops.py fills in.
#pragma once
#include "numbers.cuh"

// Each lane asks for them all, and the assembler loads them once.
template <class T> __device__ inline Pack<T, 8> lanes_at(const T* first) {
    unsigned words[sizeof(T) / 2][4];
#pragma unroll
    for (unsigned i = 0; i < sizeof(T) / 2; ++i) load_chunk(words[i], first + 4 * i);
    Pack<T, 8> lanes;
    memcpy(&lanes, words, sizeof lanes);
    return lanes;
}

template <unsigned LANES, unsigned APART, bool WHOLE, class T> __device__ inline void put(T* first, const float* values) {
    Pack<T, LANES> pack;
#pragma unroll
    for (unsigned lane = 0; lane < LANES; ++lane) (WHOLE ? pack.at[lane] : first[lane * APART]) = narrow<T>(values[lane]);
    if (WHOLE) *reinterpret_cast<Pack<T, LANES>*>(first) = pack;
}

// A thread loads all its elements before it stores any, so that the loads overlap and join up.
template <unsigned THREADS, unsigned COUNT, unsigned LANES, class Load, class Store>
__device__ inline void each(Load load, Store store) {
    const unsigned i = blockIdx.x * THREADS + threadIdx.x;
    if (i >= COUNT) return;
    float values[LANES];
#pragma unroll
    for (unsigned lane = 0; lane < LANES; ++lane) values[lane] = load(i, lane);
    store(i, values);
}

// A team of threads makes each result, always in the same order. ALONG puts its members side by side.
template <unsigned THREADS, unsigned COUNT, unsigned LENGTH, unsigned TEAM, bool ALONG, class Combine, class Term, class Store>
__device__ inline void reduce(Term term, Store store) {
    constexpr unsigned TEAMS = THREADS / TEAM, APART = ALONG ? 1 : TEAMS;
    const unsigned member = threadIdx.x / APART % TEAM;
    const unsigned i = blockIdx.x * TEAMS + (ALONG ? threadIdx.x / TEAM : threadIdx.x % TEAMS);
    float value = Combine::start();
    if (i < COUNT) {
#pragma unroll 8
        for (unsigned round = 0; round < LENGTH / TEAM; ++round) value = Combine::of(value, term(i, round * TEAM + member));
        if (member < LENGTH % TEAM) value = Combine::of(value, term(i, LENGTH / TEAM * TEAM + member));
    }
    float* parts = static_cast<float*>(shared_memory()) + threadIdx.x;
#pragma unroll
    for (unsigned left = TEAM; left > 1;) {
        const unsigned fan = min(left, 8u);
        if (member < left) *parts = value;
        __syncthreads();
        left /= fan;
        if (member < left) {
#pragma unroll
            for (unsigned other = 1; other < fan; ++other) value = Combine::of(value, parts[other * left * APART]);
        }
    }
    if (member == 0 && i < COUNT) store(i, &value);
}
