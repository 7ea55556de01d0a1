#pragma once
#include "resample.cuh"

struct Roi {
    Box box;
    int threshold;
};

// Float bilinear resizing to SIDE, without antialiasing: the neighbours of an output position.
struct Blend {
    int low, high;
    float fraction;
};

__device__ inline Blend blend_at(int position, int size) {
    const double source = fmin(fmax((position + 0.5) * size / SIDE - 0.5, 0.0), size - 1.0);
    const int low = int(source);
    return {low, min(low + 1, size - 1), float(source - low)};
}

__device__ inline float mix(float a, float b, float fraction) { return fmaf(fraction, b - a, a); }
