// A few rows times a large matrix of weights, where nearly all of the time is spent reading the weights.
//
// The matrix is stored once, in tiles of 16 × 16, and can be read as its transpose: a layer and its
// gradient share it. A block makes 16 columns of the result, and its warps divide the depth. They fetch
// their first tiles before the previous kernel has ended.
#pragma once
#include "numbers.cuh"

template <int R, int D, int C, bool T, int W, int H, int G> struct Product {
    static constexpr int ROWS = R, TILES = D / 16, STRIPS = C / 16, WARPS = W;
    static constexpr bool TRANSPOSED = T;
    static constexpr int HELD = H;    // Tiles that a warp has in its registers at once.
    static constexpr int GROUPS = G;  // Of eight rows, in a block.
};

// Each block asks the L2 cache for its share of weights that a later kernel will read.
template <unsigned BYTES, unsigned BLOCKS> __device__ inline void send_for(const void* weights) {
    constexpr unsigned SHARE = (BYTES / 256 + BLOCKS - 1) / BLOCKS * 256;
    const unsigned first = blockIdx.x * SHARE;
    if (threadIdx.x == 0 && first < BYTES) prefetch(static_cast<const char*>(weights) + first, min(SHARE, BYTES - first));
}

// A thread has eight weights of a tile: of lines `lane / 4` and 8 further on, the places `lane % 4 * 2`,
// the next, and both 8 further on. That is how the tensor cores take them. Lines and places are both
// stored in this order, which makes a thread's four places neighbours.
__device__ inline int stored_as(int place) { return place % 8 / 2 * 4 + place / 8 * 2 + place % 2; }

// `four(row, depth)` gives four neighbouring elements of the rows. INT8 weights have a step for each column.
template <class Product, class T, class W, class Y, class Four, class Waited>
__device__ inline void multiply(const W* weights, const float* steps, Y* result, Four four, Waited waited) {
    constexpr int HELD = Product::HELD, GROUPS = Product::GROUPS, WARPS = Product::WARPS, ROUND = WARPS * HELD;
    constexpr int ROWS = Product::ROWS < 8 * GROUPS ? Product::ROWS : 8 * GROUPS;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int strip = blockIdx.x % Product::STRIPS, first_row = blockIdx.x / Product::STRIPS * ROWS;
    auto exists = [&](int tile) { return Product::TILES % ROUND == 0 || tile < Product::TILES; };
    constexpr int LOADS = sizeof(W) == 4 ? 2 : 1, WORDS = 2 * sizeof(W) / LOADS;
    unsigned held[HELD][LOADS][WORDS];
    auto fetch = [&](int first) {
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            const int tile = exists(first + i) ? first + i : 0;
            const int stored = Product::TRANSPOSED ? tile * Product::STRIPS + strip : strip * Product::TILES + tile;
#pragma unroll
            for (int n = 0; n < LOADS; ++n) load_early(held[i][n], weights + 256 * stored + 8 * lane + 4 * n);
        }
    };
    fetch(warp * HELD);
    const float step = sizeof(W) == 1 ? steps[16 * strip + stored_as(threadIdx.x % 16)] : 1.0f;
    await_previous();
    waited();
    __syncwarp();  // Or the assembler moves that to after the products.

    // On tensor cores a thread has a share of every row's sums. Otherwise it has parts of all of them.
    constexpr bool CORES = sizeof(T) == 2;
    float sums[CORES ? GROUPS : ROWS][4] = {};
#pragma unroll 1
    for (int first = warp * HELD, left = Product::TILES; left > 0; first += ROUND, left -= ROUND) {
        if (left != Product::TILES) fetch(first);
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            auto from = [&](int row, int place) {
                const bool real = exists(first + i) && first_row + row < Product::ROWS;
                return real ? four(first_row + row, 16 * (first + i) + place) : Pack<T, 4>{};
            };
            if constexpr (CORES) {
                unsigned a[4], b[2];
#pragma unroll
                for (int n = 0; n < 4; ++n) {
                    const unsigned pair = sizeof(W) == 1 ? halves_of(held[i][0][n / 2], n % 2) : held[i][0][n % WORDS];
                    if (Product::TRANSPOSED) a[n % 2 * 2 + n / 2] = transposed(pair);
                    else a[n] = pair;
                }
#pragma unroll
                for (int group = 0; group < GROUPS; ++group) {
                    const Pack<T, 4> x = from(8 * group + lane / 4, lane % 4 * 4);
                    memcpy(b, &x, sizeof b);
                    multiply_add(T(), sums[group], a, b[0], b[1]);
                }
            } else {
                W own[8];
                memcpy(own, held[i], sizeof own);
#pragma unroll
                for (int row = 0; row < ROWS; ++row) {
                    const Pack<T, 4> x = from(row, (Product::TRANSPOSED ? lane / 8 : lane % 4) * 4);
#pragma unroll
                    for (int n = 0; n < 8; ++n) {
                        const int line = n / 2 % 2, place = n / 4 * 2 + n % 2;
                        const float factor = !Product::TRANSPOSED ? x.at[place] : lane / 4 % 2 ? x.at[2 * line + 1] : x.at[2 * line];
                        float& sum = sums[row][Product::TRANSPOSED ? place : line];
                        sum = fmaf(widen(own[n]), factor, sum);
                    }
                }
            }
        }
    }

    constexpr int SHARES = CORES ? 1 : Product::TRANSPOSED ? 8 : 4;  // Of one sum, in a warp.
    const auto parts = static_cast<float(*)[ROWS][16]>(shared_memory());
#pragma unroll
    for (int n = 0; n < int(sizeof sums / sizeof(float)); ++n) {
        const int k = n % 4, row = CORES ? n / 4 * 8 + lane % 4 * 2 + k % 2 : n / 4;
        if (CORES && row < ROWS) parts[warp][row][k / 2 * 8 + lane / 4] = sums[n / 4][k];
        if (SHARES == 4 && k < 2) parts[4 * warp + lane % 4][row][k * 8 + lane / 4] = sums[n / 4][k];
        if (SHARES == 8) parts[8 * warp + lane / 4][row][k / 2 * 8 + lane % 4 * 2 + k % 2] = sums[n / 4][k];
    }
    __syncthreads();
    for (int row = threadIdx.x / 16; row < ROWS && first_row + row < Product::ROWS; row += 2 * WARPS) {
        float total = 0.0f;
#pragma unroll
        for (int part = 0; part < SHARES * WARPS; ++part) total += parts[part][row][threadIdx.x % 16];
        result[((first_row + row) * Product::STRIPS + strip) * 16 + stored_as(threadIdx.x % 16)] = narrow<Y>(total * step);
    }
}
