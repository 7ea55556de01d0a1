// Each crop mode leaves a view, which resample.cuh turns into the local branch's input.
#pragma once
#include "common.cuh"

// Grid: AREA / THREADS, frames. Every oddity here is in the code that the weights were trained with.
extern "C" __global__ void cut_release(const float* images, const Roi* rois, u8* scratch, View* views) {
    await_previous();
    constexpr int FIRST = 74, SIZE = 75, RESIZED = 256, MARGIN = (RESIZED - SIDE) / 2;
    const Box box = rois[blockIdx.y].box;
    const int at = blockIdx.x * THREADS + threadIdx.x, x = at % SIDE, y = at / SIDE;
    u8* pixels = scratch + i64(blockIdx.y) * 3 * AREA;
    if (at == 0) {
        views[blockIdx.y] = {pixels + 3 * (box.y0 * SIDE + box.x0), 3 * SIDE, 3, 1, nullptr, 0,
                             box.x1 - box.x0, box.y1 - box.y0, RESIZED, RESIZED, MARGIN, MARGIN};
    }
    if (x < box.x0 || x >= box.x1 || y < box.y0 || y >= box.y1) return;
    const Blend across = blend_at(x, SIZE), down = blend_at(y, SIZE);
    for (int channel = 0; channel < 3; ++channel) {
        // The planar image is read as if it were interleaved.
        const float* middle = images + i64(blockIdx.y) * 3 * AREA + 3 * (FIRST * SIDE + FIRST) + channel;
        auto line = [&](int row) {
            const float* values = middle + 3 * SIDE * row;
            return mix(values[3 * across.low], values[3 * across.high], across.fraction);
        };
        pixels[3 * at + channel] = int(mix(line(down.low), line(down.high), down.fraction) * 256.0f) & 255;
    }
}

// Grid: frames. The ROI at the frame's full resolution, stretched to the square.
extern "C" __global__ void cut_paper(const View* frames, const Roi* rois, View* views) {
    await_previous();
    if (threadIdx.x) return;
    const View frame = frames[blockIdx.x];
    const Box box = box_to_view(frame, rois[blockIdx.x].box);
    views[blockIdx.x] = {frame.pixels + box.y0 * frame.row_stride + box.x0 * frame.column_stride,
                         frame.row_stride, frame.column_stride, frame.channel_stride, nullptr, 0,
                         box.x1 - box.x0, box.y1 - box.y0, SIDE, SIDE, 0, 0};
}
