// The box of all that the stretch leaves brighter than black: survey in tissue.py.
#pragma once
#include "contrast.cuh"

// The first and last of each. If there is no tissue, low is above high.
struct Tissue {
    Span columns, rows;
};

// Grid: 1.
extern "C" __global__ void reset_tissue(Span* stored, Tissue* tissue) {
    if (threadIdx.x == 0) *stored = tissue->columns = tissue->rows = {1 << 16, 0};
}

extern "C" __global__ void measure_span(const View* view, Span* stored) {
    const View v = *view;
    measure(v, [&](int x, int y) { return stored_at(v, x, y); }, stored);
}

// Blocks take rows in turn.
extern "C" __global__ void find_tissue(const View* view, const Span* stored, Tissue* tissue) {
    __shared__ Tissue block;
    const View v = *view;
    if (int(blockIdx.x) >= v.height) return;
    const Span span = *stored;
    Tissue own = {{1 << 16, 0}, {1 << 16, 0}};
    if (threadIdx.x == 0) block = own;
    __syncthreads();
    for (int y = blockIdx.x; y < v.height; y += gridDim.x)
        for (int x = threadIdx.x; x < v.width; x += THREADS)
            if (stretch(stored_at(v, x, y), span))
                own = {{min(own.columns.low, x), max(own.columns.high, x)}, {min(own.rows.low, y), y}};
    auto widen = [](Tissue* box, const Tissue& by) {
        atomicMin(&box->columns.low, by.columns.low), atomicMax(&box->columns.high, by.columns.high);
        atomicMin(&box->rows.low, by.rows.low), atomicMax(&box->rows.high, by.rows.high);
    };
    widen(&block, own);
    __syncthreads();
    if (threadIdx.x == 0) widen(tissue, block);
}
