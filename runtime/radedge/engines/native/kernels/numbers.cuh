// All arithmetic is in FP32, whatever is stored, apart from the integer sums of an INT8 convolution.
// Nothing here hides a NaN, so an overflow is always seen. INT8 has none, so it is `noted` instead.
#pragma once
#include "hardware.cuh"
#include "overlap.cuh"

template <class T, int N> struct alignas(N * sizeof(T)) Pack {
    T at[N];
};

// As whole words, which the compiler does not take apart.
template <int N, class T> __device__ inline Pack<T, N> load_pack(const T* first) {
    const auto words = *reinterpret_cast<const Pack<unsigned, N * sizeof(T) / 4>*>(first);
    Pack<T, N> pack;
    memcpy(&pack, &words, sizeof pack);
    return pack;
}
template <int N, class T> __device__ inline void store_pack(T* first, const Pack<T, N>& pack) {
    Pack<unsigned, N * sizeof(T) / 4> words;
    memcpy(&words, &pack, sizeof pack);
    *reinterpret_cast<decltype(words)*>(first) = words;
}

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(Bfloat value) { return __int_as_float(unsigned(value.bits) << 16); }
__device__ inline void round_to(float& out, float value) { out = value; }

// A whole number lies in the low bits of its sum with this. That is quicker than the conversion instructions.
typedef signed char Int8;
constexpr float SHIFT = 12582912.0f;
__device__ inline float widen(Int8 value) { return __int_as_float(0x4B400000 + value) - SHIFT; }
__device__ inline void round_to(Int8& out, float value) {
    out = Int8(__float_as_uint(fminf(fmaxf(value, -128.0f), 127.0f) + SHIFT));
}

template <class T> __device__ inline T narrow(float value) {
    T out;
    round_to(out, value);
    return out;
}

// Leaves a NaN in a frame's flag, which is added to its outputs, if a value has overflowed.
__device__ inline float noted(float value, float* flag) {
    if (!isfinite(value)) *flag = value - value;
    return value;
}

__device__ inline float relu(float value) { return larger(value, 0.0f); }
__device__ inline float sign(float value) { return value > 0.0f ? 1.0f : value < 0.0f ? -1.0f : value; }

struct Sum {
    __device__ static float start() { return 0.0f; }
    __device__ static float of(float a, float b) { return a + b; }
};

struct Most {
    __device__ static float start() { return __int_as_float(0xff800000); }
    __device__ static float of(float a, float b) { return larger(a, b); }
};
