// The outlines that loops.py fills in.
#pragma once
#include "numbers.cuh"

// Each lane asks for them all, and the assembler loads them once.
template <class T> __device__ inline Pack<T, 8> lanes_at(const T* first) {
    if constexpr (sizeof(T) == 1) {
        return load_pack<8>(first);
    } else {
        unsigned words[sizeof(T) / 2][4];
#pragma unroll
        for (unsigned i = 0; i < sizeof(T) / 2; ++i) load_chunk(words[i], first + 4 * i);
        Pack<T, 8> lanes;
        memcpy(&lanes, words, sizeof lanes);
        return lanes;
    }
}

template <unsigned LANES, unsigned APART, bool WHOLE, class T> __device__ inline void put(T* first, const float* values, float per_step) {
    Pack<T, LANES> pack;
#pragma unroll
    for (unsigned lane = 0; lane < LANES; ++lane) (WHOLE ? pack.at[lane] : first[lane * APART]) = narrow<T>(values[lane] * per_step);
    if constexpr (WHOLE) store_pack(first, pack);
}

// In both outlines, a block makes SHARE of the COUNT results.

// A thread loads all its elements before it stores any, so that the loads overlap and join up.
template <unsigned THREADS, unsigned COUNT, unsigned SHARE, unsigned LANES, class Load, class Store>
__device__ inline void each(Load load, Store store) {
    constexpr unsigned ROUNDS = (SHARE + THREADS - 1) / THREADS;
    const unsigned first = blockIdx.x * SHARE + threadIdx.x;
    auto owns = [&](unsigned round) {
        return (SHARE % THREADS == 0 || round * THREADS + threadIdx.x < SHARE) && (COUNT % SHARE == 0 || first + round * THREADS < COUNT);
    };
    float values[ROUNDS][LANES] = {};
#pragma unroll
    for (unsigned round = 0; round < ROUNDS; ++round) {
        if (!owns(round)) continue;
#pragma unroll
        for (unsigned lane = 0; lane < LANES; ++lane) values[round][lane] = load(first + round * THREADS, lane);
    }
#pragma unroll
    for (unsigned round = 0; round < ROUNDS; ++round)
        if (owns(round)) store(first + round * THREADS, values[round]);
}

// A team of threads makes each result, always in the same order. ALONG puts its members side by side.
template <unsigned THREADS, unsigned COUNT, unsigned SHARE, unsigned LENGTH, unsigned TEAM, bool ALONG, class Combine, class Term, class Store>
__device__ inline void reduce(Term term, Store store) {
    constexpr unsigned TEAMS = THREADS / TEAM, APART = ALONG ? 1 : TEAMS;
    const unsigned member = threadIdx.x / APART % TEAM, team = ALONG ? threadIdx.x / TEAM : threadIdx.x % TEAMS;
    const unsigned i = team < SHARE ? blockIdx.x * SHARE + team : COUNT;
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
