// OpenCV's 8-bit bilinear resize, bit for bit, onto a padded canvas.
#pragma once
#include "contrast.cuh"

constexpr int PADDING = 114, ONE = 2048;

// Letterbox in geometry.py.
struct Letterbox {
    int width, height, left, top;
};

__device__ inline Letterbox fit(const View& v, int limit_rows, int limit_columns, int rows, int columns) {
    const double scale = fmin(double(limit_rows) / v.height, double(limit_columns) / v.width);
    const int width = max(int(rint(v.width * scale)), 1), height = max(int(rint(v.height * scale)), 1);
    return {width, height, (columns - width) / 2, (rows - height) / 2};
}

// With no limit the canvas is a window, and the view says where that lies.
__device__ inline Letterbox placed(const View& v, int limit_rows, int limit_columns, int rows, int columns) {
    if (!limit_rows) return {v.resized_width, v.resized_height, -v.left, -v.top};
    return fit(v, limit_rows, limit_columns, rows, columns);
}

struct Neighbours {
    int first, second, first_weight, second_weight;
};

// Past an edge OpenCV weights columns wholly to one side but rows as usual, which rounds differently.
__device__ inline Neighbours neighbours(int position, int size, int resized, bool columns) {
    const float place = float((position + 0.5) * (1.0 / (double(resized) / size)) - 0.5);
    const int first = int(floorf(place));
    const float share = columns && (first < 0 || first >= size - 1) ? 0.0f : place - first;
    return {min(max(first, 0), size - 1), min(first + 1, size - 1), int(rintf((1.0f - share) * ONE)),
            int(rintf(share * ONE))};
}

// Grid: columns / THREADS, rows, slices.
extern "C" __global__ void letterbox(const View* views, const Contrast* contrasts, int limit_rows, int limit_columns,
                                     int rows, int columns, float* images) {
    // Most GPUs are slow in double precision, so what a row shares is worked out once.
    __shared__ Letterbox place;
    __shared__ Neighbours down;
    const View v = views[blockIdx.z];
    const Contrast* c = contrasts + blockIdx.z;
    const int column = blockIdx.x * THREADS + threadIdx.x, row = blockIdx.y;
    if (threadIdx.x == 0) {
        place = placed(v, limit_rows, limit_columns, rows, columns);
        down = neighbours(row - place.top, v.height, place.height, false);
    }
    __syncthreads();
    if (column >= columns) return;
    const int x = column - place.left, y = row - place.top;
    int level = PADDING;
    if (x >= 0 && x < place.width && y >= 0 && y < place.height) {
        const Neighbours across = neighbours(x, v.width, place.width, true);
        auto line = [&](int at, int weight) {
            const int sum = equalised_at(v, *c, across.first, at) * across.first_weight +
                            equalised_at(v, *c, across.second, at) * across.second_weight;
            return weight * (sum >> 4) >> 16;
        };
        level = (line(down.first, down.first_weight) + line(down.second, down.second_weight) + 2) >> 2;
    }
    images[(i64(blockIdx.z) * rows + row) * columns + column] = level / 255.0f;
}
