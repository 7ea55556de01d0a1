// Pillow's 8-bit antialiased bilinear resize, bit for bit, with the crop and the normalisation.
#pragma once
#include "view.cuh"

constexpr int SIDE = 224;
constexpr int AREA = SIDE * SIDE;
constexpr int MAX_TAPS = 152;  // Enough to bring 16,384 pixels down to SIDE.
constexpr int BITS = 22;

// One axis of a resize. Neighbouring threads read neighbouring weights.
struct Taps {
    int first[SIDE], count[SIDE];
    int weights[MAX_TAPS][SIDE];
};

// Grid: axes (x, y), frames. Pillow's weights are made in double precision, in this order.
extern "C" __global__ void plan_resample(const View* views, Taps* plans) {
    await_previous();
    const int i = threadIdx.x;
    if (i >= SIDE) return;
    const View& view = views[blockIdx.y];
    const bool vertical = blockIdx.x;
    const int size = vertical ? view.height : view.width;
    const double scale = double(size) / (vertical ? view.resized_height : view.resized_width);
    const double support = fmax(scale, 1.0), inverse = 1.0 / support;
    const double centre = (i + (vertical ? view.top : view.left) + 0.5) * scale;
    const int first = max(int(centre - support + 0.5), 0);
    const int count = min(int(centre + support + 0.5), size) - first;
    auto weight = [&](int tap) { return fmax(1.0 - fabs((tap + first - centre + 0.5) * inverse), 0.0); };
    double total = 0.0;
    for (int tap = 0; tap < count; ++tap) total += weight(tap);
    Taps& plan = plans[2 * blockIdx.y + vertical];
    plan.first[i] = first, plan.count[i] = count;
    for (int tap = 0; tap < count; ++tap) plan.weights[tap][i] = int(0.5 + weight(tap) / total * (1 << BITS));
}

__device__ inline int to_level(int sum) { return min((sum + (1 << (BITS - 1))) >> BITS, 255); }

// Grid: AREA / THREADS, frames. Each thread redoes the horizontal pass for its own rows, so no
// buffer depends on the frame's size.
extern "C" __global__ void resample(const View* views, const Taps* plans, const float* levels, int channels, float* images) {
    await_previous();
    const View view = views[blockIdx.y];
    const Taps &across = plans[2 * blockIdx.y], &down = plans[2 * blockIdx.y + 1];
    const int at = blockIdx.x * THREADS + threadIdx.x, x = at % SIDE, y = at / SIDE;
    const int columns = across.count[x], rows = down.count[y];
    const u8* corner = view.pixels + down.first[y] * view.row_stride + across.first[x] * view.column_stride;
    int level = 0;
    for (int channel = 0; channel < channels; ++channel) {
        if (channel == 0 || view.channel_stride) {
            int sum = 0;
            for (int row = 0; row < rows; ++row) {
                const u8* line = corner + row * view.row_stride + channel * view.channel_stride;
                int partial = 0;
                for (int tap = 0; tap < columns; ++tap)
                    partial += across.weights[tap][x] * line[tap * view.column_stride];
                sum += down.weights[row][y] * to_level(partial);
            }
            level = to_level(sum);
        }
        images[(i64(blockIdx.y) * channels + channel) * AREA + at] = levels[channel * 256 + level];
    }
}
