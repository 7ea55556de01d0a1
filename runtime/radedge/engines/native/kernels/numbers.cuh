// All arithmetic is in FP32, whatever is stored. Nothing here hides a NaN, so an overflow is always seen.
#pragma once
#include "hardware.cuh"

template <class T, int N> struct alignas(N * sizeof(T)) Pack {
    T at[N];
};

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(Bfloat value) { return __int_as_float(unsigned(value.bits) << 16); }
__device__ inline void round_to(float& out, float value) { out = value; }

template <class T> __device__ inline T narrow(float value) {
    T out;
    round_to(out, value);
    return out;
}

__device__ inline float relu(float value) { return value < 0.0f ? 0.0f : value; }
__device__ inline float sign(float value) { return value > 0.0f ? 1.0f : value < 0.0f ? -1.0f : value; }

struct Sum {
    __device__ static float start() { return 0.0f; }
    __device__ static float of(float a, float b) { return a + b; }
};

struct Most {
    __device__ static float start() { return __int_as_float(0xff800000); }
    __device__ static float of(float a, float b) { return a > b || a != a ? a : b; }
};
