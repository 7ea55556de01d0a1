#pragma once
#include "common.cuh"

// Whether the analysed area spans at most two grey levels. Grid: frames.
// It starts in the middle and stops at the first contrast, so a real frame takes one round.
extern "C" __global__ void flag_blank(const View* views, int* blank) {
    await_previous();
    __shared__ int least, most;
    const View view = views[blockIdx.x];
    const Box area = box_to_view(view, {0, 0, SIDE, SIDE});
    const int width = area.x1 - area.x0, count = width * (area.y1 - area.y0);
    constexpr int ROUND = 8 * THREADS;
    if (threadIdx.x == 0) least = 255, most = 0;
    __syncthreads();
    bool flat = true;
    for (int done = 0; flat && done < count; done += ROUND) {
        int low = 255, high = 0;
        for (int i = done + threadIdx.x; i < min(done + ROUND, count); i += THREADS) {
            const int at = (i + count / 2) % count;
            const u8* p = view.pixels + (area.y0 + at / width) * view.row_stride +
                          (area.x0 + at % width) * view.column_stride;
            // Pillow's luma.
            const int grey =
                (19595 * p[0] + 38470 * p[view.channel_stride] + 7471 * p[2 * view.channel_stride] + 32768) >> 16;
            low = min(low, grey), high = max(high, grey);
        }
        atomicMin(&least, low), atomicMax(&most, high);
        __syncthreads();
        flat = most - least < 2;
        __syncthreads();
    }
    if (threadIdx.x == 0) blank[blockIdx.x] = flat;
}
