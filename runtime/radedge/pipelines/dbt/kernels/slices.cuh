// All that the host needs of a slice that was decoded on the GPU, so that no clean slice is copied back.
// Every grid is: any, 1, tasks. Blocks take rows in turn.
#pragma once
#include "contrast.cuh"

constexpr int MAX_CELLS = 160, MIN_CELL_SIDE = 4;  // cell_side in tissue.py.

// The first and last of each. If there is no tissue, low is above high.
struct Tissue {
    Span columns, rows;
};

// TASK in cuda_steps.py.
struct Task {
    View view;  // Of a slice, or of a square in one.
    u8* target;
    const u8* shades;  // The grey level that a viewer shows for each stored value.
    Span slice;        // The least and largest value of the slice that a square lies in.
    // The rest is measured.
    Span span;
    Tissue tissue;
    int first_column, last_column;  // Their sums.
    int differs;
};

template <class Visit> __device__ inline void for_pixels(int width, int height, Visit visit) {
    for (int y = blockIdx.x; y < height; y += gridDim.x)
        for (int x = threadIdx.x; x < width; x += THREADS) visit(x, y);
}

// If the decoder then writes nothing, the slice is blank, and not the one that was here before.
extern "C" __global__ void clear_slice(const Task* tasks) {
    const View v = tasks[blockIdx.z].view;
    unsigned short* values = reinterpret_cast<unsigned short*>(v.pixels);
    for_pixels(v.width, v.height, [&](int x, int y) { values[y * v.width + x] = 0; });
}

extern "C" __global__ void measure_span(Task* tasks) {
    const View v = tasks[blockIdx.z].view;
    measure(v, [&](int x, int y) { return stored_at(v, x, y); }, &tasks[blockIdx.z].span);
}

// The box of all that the stretch leaves brighter than black, and the sums that tell the breast's side.
extern "C" __global__ void survey(Task* tasks) {
    __shared__ Tissue block;
    Task& task = tasks[blockIdx.z];
    const View v = task.view;
    if (int(blockIdx.x) >= v.height) return;
    const Span span = task.span;
    Tissue own = {{1 << 16, 0}, {1 << 16, 0}};
    if (threadIdx.x == 0) block = own;
    __syncthreads();
    for_pixels(v.width, v.height, [&](int x, int y) {
        const int value = stored_at(v, x, y);
        if (stretch(value, span)) own = {{min(own.columns.low, x), max(own.columns.high, x)}, {min(own.rows.low, y), y}};
        if (x == 0) atomicAdd(&task.first_column, value);
        if (x == v.width - 1) atomicAdd(&task.last_column, value);
    });
    auto widen = [](Tissue* box, const Tissue& by) {
        atomicMin(&box->columns.low, by.columns.low), atomicMax(&box->columns.high, by.columns.high);
        atomicMin(&box->rows.low, by.rows.low), atomicMax(&box->rows.high, by.rows.high);
    };
    widen(&block, own);
    __syncthreads();
    if (threadIdx.x == 0) widen(&task.tissue, block);
}

// Cells in tissue.py. The target gets the least value of each cell, and then the largest of each.
extern "C" __global__ void measure_cells(const Task* tasks) {
    const View v = tasks[blockIdx.z].view;
    unsigned short* lows = reinterpret_cast<unsigned short*>(tasks[blockIdx.z].target);
    const int side = max((max(v.width, v.height) + MAX_CELLS - 1) / MAX_CELLS, MIN_CELL_SIDE);
    const int columns = (v.width + side - 1) / side, rows = (v.height + side - 1) / side;
    for_pixels(columns, rows, [&](int column, int row) {
        Span own = {1 << 16, 0};
        for (int y = row * side; y < min((row + 1) * side, v.height); ++y)
            for (int x = column * side; x < min((column + 1) * side, v.width); ++x) {
                const int value = stored_at(v, x, y);
                own = {min(own.low, value), max(own.high, value)};
            }
        lows[row * columns + column] = own.low, lows[(rows + row) * columns + column] = own.high;
    });
}

// The target holds the values that the slice should have.
extern "C" __global__ void compare(Task* tasks) {
    Task& task = tasks[blockIdx.z];
    const View v = task.view;
    const unsigned short* expected = reinterpret_cast<const unsigned short*>(task.target);
    bool differs = false;
    for_pixels(v.width, v.height, [&](int x, int y) { differs |= stored_at(v, x, y) != expected[y * v.width + x]; });
    if (differs) atomicMax(&task.differs, 1);
}

// Stretched as its slice is, and then by its own span. A stretch keeps the order of values, so that
// span follows from the stored one.
extern "C" __global__ void cut_crop(const Task* tasks) {
    const Task task = tasks[blockIdx.z];
    const View& v = task.view;
    const Span own = {stretch(task.span.low, task.slice), stretch(task.span.high, task.slice)};
    for_pixels(v.width, v.height, [&](int x, int y) {
        task.target[y * v.width + x] = stretch(stretch(stored_at(v, x, y), task.slice), own);
    });
}

// The rounded mean of each square of shades, which an edge may cut short.
extern "C" __global__ void reduce(const Task* tasks, int factor) {
    const Task task = tasks[blockIdx.z];
    const View& v = task.view;
    const int width = (v.width + factor - 1) / factor;
    for_pixels(width, (v.height + factor - 1) / factor, [&](int x, int y) {
        const int columns = min(factor, v.width - x * factor), rows = min(factor, v.height - y * factor);
        unsigned sum = columns * rows / 2;
        for (int row = 0; row < rows; ++row)
            for (int column = 0; column < columns; ++column)
                sum += task.shades[stored_at(v, x * factor + column, y * factor + row)];
        task.target[y * width + x] = sum / (columns * rows);
    });
}
