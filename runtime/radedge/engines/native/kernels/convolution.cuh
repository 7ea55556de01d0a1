// A convolution as a product: pixels × depth times depth × filters, where depth runs over the
// window's rows, its columns and the channels. 16-bit types use the tensor cores; FP32 is true FP32.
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
template <int P, int F, int PW, int FW, int C, int S> struct Tile {
    static constexpr int PIXELS = P, FILTERS = F, PIXEL_WARPS = PW, FILTER_WARPS = FW, DEPTH_WARPS = 8 / (PW * FW);
    static constexpr int CHUNKS = C, STAGES = S;
    // A warp's share is DOWN × ACROSS pieces of 16 × 8 sums, and each thread has four of each piece.
    static constexpr int DOWN = P / PW / 16, ACROSS = F / FW / 8;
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
template <class T, class Tile>
__device__ inline void accumulate(float (&sums)[Tile::DOWN][Tile::ACROSS][4], Chunk* stage, int pixel, int filter, int first) {
    constexpr int CHUNKS = Tile::CHUNKS / Tile::DEPTH_WARPS;
    const int lane = threadIdx.x % 32;
    filter += Tile::PIXELS;
    if constexpr (sizeof(T) == 2) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            unsigned a[Tile::DOWN][4], b[4];
#pragma unroll
            for (int i = 0; i < Tile::DOWN; ++i)
                load_matrices(a[i], chunk_at<Tile>(stage, pixel + 16 * i + lane % 16, first + chunk + lane / 16));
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
                const Chunk a = *chunk_at<Tile>(stage, pixel + 8 * i + lane / 4, chunk);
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
            const int own = row + i * APART, filter = first_filter + own;
            const bool real = (DEPTH % STEP == 0 || depth < DEPTH) && (Output::FILTERS % Tile::FILTERS == 0 || filter < Output::FILTERS);
            start_copy(chunk_at<Tile>(stage(step), Tile::PIXELS + own, chunk), weights + (real ? filter * DEPTH + depth : 0), real);
        }
    }
};

template <class T, Activation ACTIVATION> __device__ inline float activate(float value) {
    if (ACTIVATION != SILU) return ACTIVATION == RELU ? relu(value) : value;
    return sizeof(T) == 2 ? __fdividef(value, 1.0f + __expf(-value)) : value / (1.0f + expf(-value));
}

// Grid: tiles, with the filters' changing fastest.
template <class T, class Input, class Output, class Window, class Tile, Activation ACTIVATION, When RESIDUAL>
__device__ inline void convolve(const T* image, const T* weights, const float* bias, const T* residual, T* result) {
    typedef Loader<T, Input, Output, Window, Tile> Load;
    constexpr int COLUMNS = (Output::FILTERS + Tile::FILTERS - 1) / Tile::FILTERS, AHEAD = Tile::STAGES - 1;
    const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;
    const int first_pixel = blockIdx.x / COLUMNS * Tile::PIXELS, first_filter = blockIdx.x % COLUMNS * Tile::FILTERS;
    const Load load(image, weights, first_pixel, first_filter);

    // At the end, a thread finishes four filters of every so many pixels.
    constexpr int APART = 1024 / Tile::FILTERS, ROUNDS = (Tile::PIXELS + APART - 1) / APART;
    const int own_row = thread / (Tile::FILTERS / 4), own_column = thread % (Tile::FILTERS / 4) * 4, filter = first_filter + own_column;
    auto owns = [&](int row) { return row < Tile::PIXELS && first_pixel + row < Output::PIXELS && filter < Output::FILTERS; };
    const Chunk biases = *reinterpret_cast<const Chunk*>(bias + min(filter, Output::FILTERS - 4));
    Pack<T, 4> residuals[ROUNDS] = {};
    auto fetch_residuals = [&] {
#pragma unroll
        for (int i = 0; i < ROUNDS; ++i) {
            if (const int row = own_row + i * APART; RESIDUAL != NEVER && owns(row))
                residuals[i] = *reinterpret_cast<const Pack<T, 4>*>(residual + (first_pixel + row) * Output::RESIDUAL_STEP + filter);
        }
    };

#pragma unroll
    for (int step = 0; step < AHEAD; ++step) load.start_filters(step);
    if constexpr (Load::STEPS > AHEAD) {
        if (first_pixel == 0 && thread < Tile::FILTERS && first_filter + thread < Output::FILTERS)
            prefetch(weights + (first_filter + thread) * Load::DEPTH + AHEAD * Load::STEP, (Load::DEPTH - AHEAD * Load::STEP) * sizeof(T));
    }
    await_previous();
#pragma unroll
    for (int step = 0; step < AHEAD; ++step) load.start_pixels(step), end_group();
    constexpr bool ROOMY = sizeof residuals <= 64;  // Or they would crowd the sums out of the registers.
    if (ROOMY) fetch_residuals();

    const int warp_pixel = warp % Tile::PIXEL_WARPS * Tile::DOWN * 16;
    const int warp_filter = warp / Tile::PIXEL_WARPS % Tile::FILTER_WARPS * Tile::ACROSS * 8;
    const int warp_depth = warp / (Tile::PIXEL_WARPS * Tile::FILTER_WARPS);
    float sums[Tile::DOWN][Tile::ACROSS][4] = {};
#pragma unroll 1
    for (int step = 0; step < Load::STEPS; ++step) {
        await_groups<AHEAD - 1>();
        __syncthreads();
        if (step + AHEAD < Load::STEPS) load.start_pixels(step + AHEAD), load.start_filters(step + AHEAD);
        end_group();
        accumulate<T, Tile>(sums, Load::stage(step), warp_pixel, warp_filter, warp_depth * (Tile::CHUNKS / Tile::DEPTH_WARPS));
    }
    __syncthreads();

    // The sums meet in shared memory, which also puts them in the order that they are written in.
    const auto parts = static_cast<float(*)[Tile::PIXELS][Tile::FILTERS + 8]>(shared_memory());
#pragma unroll
    for (int n = 0; n < 2 * Tile::DOWN * Tile::ACROSS; ++n) {
        const int i = n / Tile::ACROSS, j = n % Tile::ACROSS;
        const float* pair = sums[i / 2][j] + i % 2 * 2;
        float* at = &parts[warp_depth][warp_pixel + 8 * i + lane / 4][warp_filter + 8 * j + lane % 4 * 2];
        *reinterpret_cast<Pack<float, 2>*>(at) = {pair[0], pair[1]};
    }
    if (!ROOMY) fetch_residuals();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) {
        const int row = own_row + i * APART;
        if (!owns(row)) continue;
        Chunk total = biases;
#pragma unroll
        for (int part = 0; part < Tile::DEPTH_WARPS; ++part) {
            const Chunk more = *reinterpret_cast<const Chunk*>(&parts[part][row][own_column]);
#pragma unroll
            for (int k = 0; k < 4; ++k) total.at[k] += more.at[k];
        }
        Pack<T, 4> out;
#pragma unroll
        for (int k = 0; k < 4; ++k) {
            const float other = widen(residuals[i].at[k]);
            const float value = activate<T, ACTIVATION>(RESIDUAL == BEFORE ? total.at[k] + other : total.at[k]);
            out.at[k] = narrow<T>(RESIDUAL == AFTER ? value + other : value);
        }
        *reinterpret_cast<Pack<T, 4>*>(result + (first_pixel + row) * Output::PIXEL_STEP + filter) = out;
    }
}
