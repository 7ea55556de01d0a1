// A convolution as a product: pixels × depth times depth × filters, where depth runs over the
// window's rows, its columns and the channels. 16-bit types and INT8 use the tensor cores; FP32 is true FP32.
//
// At batch 1 a layer is too small to fill a GPU, and what counts is delay. So a block's warps can
// also divide the depth, and the weights are on their way before the previous layer has ended.
#pragma once
#include "numbers.cuh"

template <int H, int W, int C, int I, int R, int P> struct Input {
    static constexpr int HEIGHT = H, WIDTH = W, CHANNELS = C, IMAGE_STEP = I, ROW_STEP = R, PIXEL_STEP = P;
};
template <int N, int H, int W, int F, int P, int R> struct Output {
    static constexpr int PIXELS = N * H * W, HEIGHT = H, WIDTH = W, FILTERS = F, PIXEL_STEP = P, RESIDUAL_STEP = R;
};
template <int H, int W, int SY, int SX, int PY, int PX, int DY, int DX> struct Window {
    static constexpr int HEIGHT = H, WIDTH = W, STRIDE_Y = SY, STRIDE_X = SX, PAD_Y = PY, PAD_X = PX, GAP_Y = DY, GAP_X = DX;
};
template <int P, int F, int PW, int FW, int C, bool G, int S, int B> struct Tile {
    static constexpr int PIXELS = P, FILTERS = F, PIXEL_WARPS = PW, FILTER_WARPS = FW, DEPTH_WARPS = 8 / (PW * FW);
    static constexpr int CHUNKS = C, STAGES = S, TERMS_AT = B;
    static constexpr bool WARPGROUPS = G;
    // A warp's share is DOWN × ACROSS pieces of 16 × 8 sums, and each thread has four of each piece.
    static constexpr int DOWN = P / PW / 16, ACROSS = F / FW / 8;
    // The filters are dealt out so that a thread's sums for a pixel are runs of this many neighbours.
    static constexpr int RUN = ACROSS < 4 ? 4 : 8;
    __device__ static int filter_in(int row) { return row / (4 * RUN) * (4 * RUN) + row % 8 / 2 * RUN + row % (4 * RUN) / 8 * 2 + row % 2; }
};
template <class T> struct SumOf {
    typedef float Type;
};
template <> struct SumOf<Int8> {
    typedef int Type;
};
enum Activation { NONE, RELU, SILU };
enum When { NEVER, BEFORE, AFTER };  // The residual is added, relative to the activation.

typedef Pack<float, 4> Chunk;

// A stage has a row for each pixel and then each filter. Each row's chunks are shuffled differently,
// so that a column of them lies in different banks.
template <class Tile> __device__ inline Chunk* chunk_at(Chunk* stage, int row, int chunk) {
    return stage + row * Tile::CHUNKS + (chunk ^ (row & 7));
}

// Adds one warp's share of a stage to its sums.
template <class T, class Tile, class Sum>
__device__ inline void accumulate(Sum (&sums)[Tile::DOWN][Tile::ACROSS][4], Chunk* stage, int pixel, int filter, int first) {
    constexpr int CHUNKS = Tile::CHUNKS / Tile::DEPTH_WARPS, APART = 16 * Tile::PIXEL_WARPS;
    const int lane = threadIdx.x % 32;
    filter += Tile::PIXELS;
    if constexpr (Tile::WARPGROUPS) {
        begin_products();
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
#pragma unroll
            for (int i = 0; i < Tile::DOWN; ++i)
                start_product(T(), sums[i], stage + (pixel / 64 * 64 + APART * i) * 8 + first + chunk, stage + filter * 8 + first + chunk);
        }
        end_products();
    } else if constexpr (sizeof(T) < 4) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            unsigned a[Tile::DOWN][4], b[4];
#pragma unroll
            for (int i = 0; i < Tile::DOWN; ++i)
                load_matrices(a[i], chunk_at<Tile>(stage, pixel + APART * i + lane % 16, first + chunk + lane / 16));
#pragma unroll
            for (int j = 0; j < Tile::ACROSS; j += 2) {
                load_matrices(b, chunk_at<Tile>(stage, filter + 8 * j + lane / 16 * 8 + lane % 8, first + chunk + lane / 8 % 2));
#pragma unroll
                for (int i = 0; i < Tile::DOWN; ++i)
                    multiply_add(T(), sums[i][j], a[i], b[0], b[1]), multiply_add(T(), sums[i][j + 1], a[i], b[2], b[3]);
            }
        }
    } else {
#pragma unroll 1
        for (int chunk = first; chunk < first + CHUNKS; ++chunk) {
            Chunk b[2 * Tile::ACROSS];
#pragma unroll
            for (int j = 0; j < 2 * Tile::ACROSS; ++j) b[j] = *chunk_at<Tile>(stage, filter + j / 2 * 8 + lane % 4 * 2 + j % 2, chunk);
#pragma unroll
            for (int i = 0; i < 2 * Tile::DOWN; ++i) {
                const Chunk a = *chunk_at<Tile>(stage, pixel + APART * (i / 2) + i % 2 * 8 + lane / 4, chunk);
#pragma unroll
                for (int n = 0; n < 8 * Tile::ACROSS; ++n) {
                    const int k = n / (2 * Tile::ACROSS), j = n % (2 * Tile::ACROSS);
                    float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
                    sum = fmaf(a.at[k], b[j].at[k], sum);
                }
            }
        }
    }
}

// Copies a block's pixels and filters to shared memory. A thread has one chunk of every so many rows.
template <class T, class Input, class Output, class Window, class Tile> struct Loader {
    static constexpr int WIDTH = 16 / sizeof(T), DEPTH = Window::HEIGHT * Window::WIDTH * Input::CHANNELS;
    static constexpr int STEP = Tile::CHUNKS * WIDTH, STEPS = (DEPTH + STEP - 1) / STEP;
    static constexpr int APART = 256 / Tile::CHUNKS, ROWS = Tile::PIXELS / APART;
    const T *image, *weights;
    const int first_filter, row = threadIdx.x / Tile::CHUNKS, chunk = threadIdx.x % Tile::CHUNKS;
    int corner[ROWS], top[ROWS], left[ROWS];

    __device__ Loader(const T* image, const T* weights, int first_pixel, int first_filter)
        : image(image), weights(weights), first_filter(first_filter) {
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            const unsigned pixel = first_pixel + row + i * APART, line = pixel / Output::WIDTH;
            top[i] = line % Output::HEIGHT * Window::STRIDE_Y - Window::PAD_Y;
            left[i] = pixel % Output::WIDTH * Window::STRIDE_X - Window::PAD_X;
            corner[i] = line / Output::HEIGHT * Input::IMAGE_STEP + top[i] * Input::ROW_STEP + left[i] * Input::PIXEL_STEP;
            if (pixel >= Output::PIXELS) top[i] = -(1 << 20);
        }
    }

    __device__ static Chunk* stage(int step) {
        return static_cast<Chunk*>(shared_memory()) + unsigned(step) % Tile::STAGES * (Tile::PIXELS + Tile::FILTERS) * Tile::CHUNKS;
    }

    __device__ void start_pixels(int step) const {
        const unsigned depth = step * STEP + chunk * WIDTH;
        const unsigned tap = DEPTH == Input::CHANNELS ? 0 : depth / Input::CHANNELS, channel = depth - tap * Input::CHANNELS;
        const int y = tap / Window::WIDTH * Window::GAP_Y, x = tap % Window::WIDTH * Window::GAP_X;
        const int offset = y * Input::ROW_STEP + x * Input::PIXEL_STEP + int(channel);
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            const bool real = (DEPTH % STEP == 0 || depth < DEPTH) && unsigned(top[i] + y) < Input::HEIGHT &&
                              (!Window::PAD_X || unsigned(left[i] + x) < Input::WIDTH);
            start_copy(chunk_at<Tile>(stage(step), row + i * APART, chunk), image + (real ? corner[i] + offset : 0), real);
        }
    }

    __device__ void start_filters(int step) const {
        const int depth = step * STEP + chunk * WIDTH;
#pragma unroll
        for (int i = 0; i < Tile::FILTERS / APART; ++i) {
            const int own = row + i * APART, filter = first_filter + Tile::filter_in(own);
            const bool real = (DEPTH % STEP == 0 || depth < DEPTH) && (Output::FILTERS % Tile::FILTERS == 0 || filter < Output::FILTERS);
            start_copy(chunk_at<Tile>(stage(step), Tile::PIXELS + own, chunk), weights + (real ? filter * DEPTH + depth : 0), real);
        }
    }
};

template <class T> __device__ inline float element_of(const unsigned* words, int place) {
    const unsigned word = words[place * sizeof(T) / 4];
    if (sizeof(T) == 1) return __int_as_float(__byte_perm(word ^ 0x80808080, 0x4B400000, 0x7650 + place % 4)) - (SHIFT + 128);
    const unsigned bits = word >> place * sizeof(T) % 4 * 8;
    T element;
    memcpy(&element, &bits, sizeof element);
    return widen(element);
}

template <class T, Activation ACTIVATION> __device__ inline float activate(float value) {
    if (ACTIVATION != SILU) return ACTIVATION == RELU ? relu(value) : value;
    return sizeof(T) < 4 ? __fdividef(value, 1.0f + __expf(-value)) : value / (1.0f + expf(-value));
}

// What turns sums into results. An INT8 tensor holds whole steps, so each has the size of its step.
template <int FILTERS> struct Terms {
    float biases[FILTERS], sum_steps[FILTERS];
    float residual_step, per_result_step;
};

// Grid: tiles, with the filters' changing fastest. A layer that runs BESIDE the previous one waits for it
// only at its own end, so that the next layer's wait covers both.
template <class Input, class Output, class Window, class Tile, Activation ACTIVATION, When RESIDUAL, bool BESIDE, class T, class R, class Y>
__device__ inline void convolve(const T* image, const T* weights, const float* constants, const R* residual, float* flags, Y* result) {
    typedef Loader<T, Input, Output, Window, Tile> Load;
    typedef typename SumOf<T>::Type Sum;
    constexpr int COLUMNS = (Output::FILTERS + Tile::FILTERS - 1) / Tile::FILTERS, AHEAD = Tile::STAGES - 1, RUN = Tile::RUN;
    constexpr int PARTS = Tile::DEPTH_WARPS, TEAM = 256 / PARTS;
    const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;
    const int first_pixel = blockIdx.x / COLUMNS * Tile::PIXELS, first_filter = blockIdx.x % COLUMNS * Tile::FILTERS;
    const int warp_pixel = warp % Tile::PIXEL_WARPS * 16;
    const int warp_filter = warp / Tile::PIXEL_WARPS % Tile::FILTER_WARPS * Tile::ACROSS * 8;
    const int part = PARTS == 1 ? 0 : thread / TEAM;
    const Load load(image, weights, first_pixel, first_filter);

    // Threads that divide the depth also divide the runs that they finish.
    constexpr int ROWS = 2 * Tile::DOWN, RUNS = ROWS * 2 * Tile::ACROSS / RUN, OWN = (RUNS + PARTS - 1) / PARTS;
    auto pixel_of = [&](int run) { return first_pixel + warp_pixel + run % ROWS / 2 * 16 * Tile::PIXEL_WARPS + run % 2 * 8 + lane / 4; };
    auto column_of = [&](int run) { return warp_filter + (run / ROWS * 4 + lane % 4) * RUN; };
    auto exists = [&](int run) {
        return run < RUNS && pixel_of(run) < Output::PIXELS && (Output::FILTERS % Tile::FILTERS == 0 || first_filter + column_of(run) < Output::FILTERS);
    };
    typedef Pack<unsigned, RUN * sizeof(R) / 4> Words;  // Or each element would get a register of its own.
    Words residuals[OWN] = {};
    auto fetch_residuals = [&] {
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            if (const int run = i * PARTS + part; RESIDUAL != NEVER && exists(run))
                residuals[i] = *reinterpret_cast<const Words*>(residual + pixel_of(run) * Output::RESIDUAL_STEP + first_filter + column_of(run));
        }
    };

    const auto& all_terms = *reinterpret_cast<const Terms<Output::FILTERS>*>(constants);
    const float residual_step = all_terms.residual_step, per_result_step = all_terms.per_result_step;
    auto& terms = *reinterpret_cast<Terms<Tile::FILTERS>*>(static_cast<char*>(shared_memory()) + Tile::TERMS_AT);
    if (const int column = 4 * thread; column < Tile::FILTERS && first_filter + column < Output::FILTERS) {
        start_copy(terms.biases + column, all_terms.biases + first_filter + column, true);
        if (sizeof(T) == 1) start_copy(terms.sum_steps + column, all_terms.sum_steps + first_filter + column, true);
    }
#pragma unroll
    for (int step = 0; step < AHEAD; ++step) load.start_filters(step);
    if constexpr (Load::STEPS > AHEAD) {
        if (first_pixel == 0 && thread < Tile::FILTERS && first_filter + thread < Output::FILTERS)
            prefetch(weights + (first_filter + thread) * Load::DEPTH + AHEAD * Load::STEP, (Load::DEPTH - AHEAD * Load::STEP) * sizeof(T));
    }
    BESIDE ? let_next_start() : await_previous();
#pragma unroll
    for (int step = 0; step < AHEAD; ++step) load.start_pixels(step), end_group();
    constexpr bool ROOMY = sizeof residuals <= (Tile::WARPGROUPS ? 128 : 64);  // Or they would crowd out the sums.
    if (ROOMY) fetch_residuals();

    Sum sums[Tile::DOWN][Tile::ACROSS][4] = {};
#pragma unroll 1
    for (int step = 0; step < Load::STEPS; ++step) {
        auto multiply = [&] { accumulate<T, Tile>(sums, Load::stage(step), warp_pixel, warp_filter, part * (Tile::CHUNKS / PARTS)); };
        await_groups<AHEAD - 1>();
        if constexpr (Tile::WARPGROUPS) publish_copies();
        __syncthreads();
        if (Tile::WARPGROUPS) multiply();  // It only starts them.
        if (step + AHEAD < Load::STEPS) load.start_pixels(step + AHEAD), load.start_filters(step + AHEAD);
        end_group();
        if constexpr (Tile::WARPGROUPS) {
            await_products();
#pragma unroll
            for (int n = 0; n < 4 * Tile::DOWN * Tile::ACROSS; ++n) pin(sums[n / 4 / Tile::ACROSS][n / 4 % Tile::ACROSS][n % 4]);
        } else {
            multiply();
        }
    }
    if (!ROOMY) fetch_residuals();

    auto sum_of = [&](int run, int k) { return sums[run % ROWS / 2][run / ROWS * (RUN / 2) + k / 2][run % 2 * 2 + k % 2]; };
    const auto parts = static_cast<Pack<Sum, 4>(*)[RUN / 4][256]>(shared_memory());
    if constexpr (PARTS > 1) {
        __syncthreads();
#pragma unroll
        for (int n = 0; n < RUNS * RUN; n += 4) {
            const int run = n / RUN, k = n % RUN;
            parts[run][k / 4][thread] = {sum_of(run, k), sum_of(run, k + 1), sum_of(run, k + 2), sum_of(run, k + 3)};
        }
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        const int run = i * PARTS + part, column = column_of(run);
        if (!exists(run)) continue;
        Pack<Y, RUN> out;
        float all = 0.0f;
#pragma unroll
        for (int from = 0; from < RUN; from += 4) {
            Pack<Sum, 4> total = {};
#pragma unroll
            for (int other = 0; other < PARTS && PARTS > 1; ++other) {
                const Pack<Sum, 4> more = parts[run][from / 4][other * TEAM + thread % TEAM];
#pragma unroll
                for (int k = 0; k < 4; ++k) total.at[k] += more.at[k];
            }
            const Chunk biases = *reinterpret_cast<const Chunk*>(terms.biases + column + from);
            const Chunk steps = *reinterpret_cast<const Chunk*>(terms.sum_steps + column + from);
#pragma unroll
            for (int k = 0; k < 4; ++k) {
                const float sum = PARTS == 1 ? sum_of(i, from + k) : total.at[k], other = element_of<R>(residuals[i].at, from + k);
                auto plus_residual = [&](float value) { return sizeof(R) == 1 ? fmaf(other, residual_step, value) : value + other; };
                float value = sizeof(T) == 1 ? fmaf(sum, steps.at[k], biases.at[k]) : sum + biases.at[k];
                value = activate<T, ACTIVATION>(RESIDUAL == BEFORE ? plus_residual(value) : value);
                if (RESIDUAL == AFTER) value = plus_residual(value);
                all += value;
                out.at[from + k] = narrow<Y>(sizeof(Y) == 1 ? value * per_result_step : value);
            }
        }
        if (sizeof(Y) == 1 && (sizeof(T) > 1 || sizeof(R) > 1) && flags) noted(all, flags + pixel_of(run) / (Output::HEIGHT * Output::WIDTH));
        store_pack(result + pixel_of(run) * Output::PIXEL_STEP + first_filter + column, out);
    }
    if (BESIDE && blockIdx.x == 0) await_end_of_previous();
}
