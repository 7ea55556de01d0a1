// The native engine's hardware.cuh for the fibers, from the PTX manual. Copies land as late as they may.
#define RADEDGE_HARDWARE
#include <deque>

#include "fibers.h"

#define __launch_bounds__(threads, blocks)
#define __expf expf
#define __fdividef(a, b) ((a) / (b))

typedef _Float16 Half;
struct Bfloat {
    unsigned short bits;
};
inline float widen(Half value) { return value; }
inline float widen(Bfloat value);
inline void round_to(Half& out, float value) { out = Half(value); }
inline void round_to(Bfloat& out, float value) {
    const unsigned bits = __float_as_uint(value);
    out.bits = value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline void await_previous() {}
inline void prefetch(const void* from, unsigned bytes) { fibers::divergent |= (size_t(from) | bytes) % 16 || !bytes; }

inline void load_chunk(unsigned (&out)[4], const void* from) {
    fibers::divergent |= size_t(from) % 16;
    std::memcpy(out, from, 16);
}

// Each launch sets it, to memory of just the size that it asked for.
extern "C" { void* dynamic_shared; }
inline void* shared_memory() { return dynamic_shared; }

namespace copies {
typedef std::vector<std::pair<void*, const void*>> Group;
static Group open[256];
static std::deque<Group> closed[256];
}  // namespace copies

[[gnu::noinline]] static void start_copy(void* to, const void* from, bool real) {
    static const char zeros[16] = {};
    fibers::divergent |= (size_t(to) | size_t(from)) % 16;
    std::memset(to, 0xFF, 16);
    copies::open[threadIdx.x].emplace_back(to, real ? from : zeros);
}
[[gnu::noinline]] static void end_group() { copies::closed[threadIdx.x].push_back(std::exchange(copies::open[threadIdx.x], {})); }
[[gnu::noinline]] static void land_groups(size_t pending) {
    for (auto& groups = copies::closed[threadIdx.x]; groups.size() > pending; groups.pop_front())
        for (auto [to, from] : groups.front()) std::memcpy(to, from, 16);
}
template <int PENDING> void await_groups() { land_groups(PENDING); }

// What each lane of this warp offers. Two tables take turns, so one barrier is enough.
template <class T> const T* offers(T own) {
    static T table[2][256];
    static bool turn[256];
    T* all = table[turn[threadIdx.x] ^= 1];
    all[threadIdx.x] = own;
    __syncthreads();
    return all + threadIdx.x / 32 * 32;
}

[[gnu::noinline]] static void load_matrices(unsigned (&out)[4], const void* row) {
    const void* const* rows = offers(row);
    const int lane = threadIdx.x % 32;
    for (int matrix = 0; matrix < 4; ++matrix)
        std::memcpy(&out[matrix], static_cast<const char*>(rows[8 * matrix + lane / 4]) + lane % 4 * 4, 4);
}

template <class T> [[gnu::noinline]] void multiply_add(T, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Fragments {
        float at[6][2];
    } own;
    const unsigned words[6] = {a[0], a[1], a[2], a[3], b0, b1};
    for (int n = 0; n < 12; ++n) own.at[n / 2][n % 2] = widen(bits_as<T>(short(words[n / 2] >> n % 2 * 16)));
    const Fragments* lanes = offers(own);
    const int lane = threadIdx.x % 32;
    for (int n = 0; n < 4; ++n)
        for (int k = 0, column = lane % 4 * 2 + n % 2; k < 16; ++k)
            sums[n] += lanes[lane / 4 * 4 + k % 8 / 2].at[n / 2 + k / 8 * 2][k % 2] * lanes[column * 4 + k % 8 / 2].at[4 + k / 8][k % 2];
}
