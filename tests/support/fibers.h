// Just enough CUDA to run the real kernels under g++. Each thread of a block is a fiber, which
// runs alone from one barrier to the next, so atomics need no locks.
#pragma once
#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __popc __builtin_popcount
#define __shared__ static
#define __syncthreads() fibers::barrier(__LINE__)

using std::max;
using std::min;

struct Index {
    unsigned x, y, z;
};
static Index threadIdx, blockIdx, gridDim;

template <class T> T atomicAdd(T* at, T value) { return std::exchange(*at, *at + value); }
template <class T> T atomicMin(T* at, T value) { return std::exchange(*at, min(*at, value)); }
template <class T> T atomicMax(T* at, T value) { return std::exchange(*at, max(*at, value)); }
template <class T> T atomicCAS(T* at, T expected, T value) { return std::exchange(*at, *at == expected ? value : *at); }

template <class To, class From> To bits_as(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}
inline long long __double_as_longlong(double value) { return bits_as<long long>(value); }
inline unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
inline float __int_as_float(int value) { return bits_as<float>(value); }

namespace fibers {

enum Status { OK, WRONG_ARGUMENTS, DIVERGENT_BARRIER };
constexpr int FINISHED = -1, STACK = 1 << 16;

struct Context {
    ucontext_t entry;
    void* jump[5];
    bool entered = false;
};

// swapcontext makes a system call, so it is used only where AddressSanitizer must see the switch.
#ifdef __SANITIZE_ADDRESS__
inline void transfer(Context& from, Context& to) { swapcontext(&from.entry, &to.entry); }
#else
[[gnu::noinline]] static void resume(Context& to) {
    if (to.entered) __builtin_longjmp(to.jump, 1);
    setcontext(&to.entry);
}
[[gnu::noinline]] static void transfer(Context& from, Context& to) {
    from.entered = true;
    if (!__builtin_setjmp(from.jump)) resume(to);
}
#endif

struct Fiber {
    Context context;
    std::vector<char> stack = std::vector<char>(STACK);
    int stopped_at = 0;  // The line of the barrier that it waits at.
};
static std::vector<Fiber> block;
static Context scheduler;
static std::function<void()> kernel;
static bool plain, divergent;

inline void barrier(int line) {
    if (plain) return void(divergent = true);
    block[threadIdx.x].stopped_at = line;
    transfer(block[threadIdx.x].context, scheduler);
}

// A fiber that finished its last kernel is already waiting for the next.
inline void start(Fiber& fiber) {
    if (fiber.stopped_at == FINISHED) return;
    getcontext(&fiber.context.entry);
    fiber.context.entry.uc_stack = {fiber.stack.data(), 0, STACK};
    fiber.context.entered = false;
    makecontext(&fiber.context.entry, [] {
        while (true) kernel(), barrier(FINISHED);
    }, 0);
}

// Every thread must stop where the first did. If that met no barrier, the rest run as plain calls.
inline void run_block(int threads, bool backwards) {
    const int first = backwards ? threads - 1 : 0;
    plain = false;
    for (int round = 0; round == 0 || (!divergent && block[first].stopped_at != FINISHED); ++round) {
        for (int i = 0; i < threads; ++i) {
            Fiber& fiber = block[threadIdx.x = backwards ? threads - 1 - i : i];
            if (plain) {
                kernel();
                continue;
            }
            if (round == 0) start(fiber);
            transfer(scheduler, fiber.context);
            divergent |= fiber.stopped_at != block[first].stopped_at;
            plain = round == 0 && i == 0 && fiber.stopped_at == FINISHED;
        }
    }
}

template <class... Parameters, size_t... I>
void call(void (*function)(Parameters...), void** arguments, std::index_sequence<I...>) {
    function(*static_cast<Parameters*>(arguments[I])...);
}

// `arguments` is the array that cuLaunchKernel takes.
template <class... Parameters>
int launch(void (*function)(Parameters...), const Index* grid, int threads, void** arguments, int count, bool backwards) {
    if (count != sizeof...(Parameters)) return WRONG_ARGUMENTS;
    kernel = [=] { call(function, arguments, std::index_sequence_for<Parameters...>()); };
    if (int(block.size()) != threads) block = std::vector<Fiber>(threads);
    gridDim = *grid, divergent = false;
    const unsigned blocks = grid->x * grid->y * grid->z;
    for (unsigned i = 0; i < blocks; ++i) {
        const unsigned n = backwards ? blocks - 1 - i : i;
        blockIdx = {n % grid->x, n / grid->x % grid->y, n / grid->x / grid->y};
        run_block(threads, backwards);
    }
    return divergent ? DIVERGENT_BARRIER : OK;
}

}  // namespace fibers

#define EXPORT(name)                                                                                            \
    extern "C" int launch_##name(const Index* grid, int threads, void** arguments, int count, int backwards) { \
        return fibers::launch(name, grid, threads, arguments, count, backwards);                                \
    }
