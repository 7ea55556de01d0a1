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

inline float larger(float a, float b) { return a > b || a != a ? a : b; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    unsigned result = 0;
    for (int n = 0; n < 4; ++n) result |= (((unsigned long long)high << 32 | low) >> 8 * (choices >> 4 * n & 7) & 255) << 8 * n;
    return result;
}

inline void __syncwarp() {}
inline void prefetch(const void* from, unsigned bytes) { fibers::divergent |= (size_t(from) | bytes) % 16 || !bytes; }

inline void load_chunk(unsigned (&out)[4], const void* from) {
    fibers::divergent |= size_t(from) % 16;
    std::memcpy(out, from, 16);
}

template <int N> void load_early(unsigned (&out)[N], const void* from) {
    fibers::divergent |= size_t(from) % sizeof out;
    std::memcpy(out, from, sizeof out);
}

inline unsigned halves_of(unsigned bytes, int pair) {
    const Half halves[2] = {Half((signed char)(bytes >> 16 * pair)), Half((signed char)(bytes >> (16 * pair + 8)))};
    return bits_as<unsigned short>(halves[0]) | unsigned(bits_as<unsigned short>(halves[1])) << 16;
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
    static T table[2][1024];
    static bool turn[1024];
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

[[gnu::noinline]] static unsigned transposed(unsigned matrix) {
    const unsigned* lanes = offers(matrix);
    const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    auto element = [&](int r, int c) { return lanes[4 * r + c / 2] >> c % 2 * 16 & 0xFFFF; };
    return element(column, row) | element(column + 1, row) << 16;
}

inline int number_in(signed char value) { return value; }
template <class T> float number_in(T value) { return widen(value); }

template <class T, class Sum> [[gnu::noinline]] void multiply_add(T, Sum (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    constexpr int EACH = 4 / sizeof(T);  // In a word.
    struct Fragments {
        Sum at[6][EACH];
    } own;
    const unsigned words[6] = {a[0], a[1], a[2], a[3], b0, b1};
    T elements[6 * EACH];
    std::memcpy(elements, words, sizeof words);
    for (int n = 0; n < 6 * EACH; ++n) own.at[n / EACH][n % EACH] = number_in(elements[n]);
    const Fragments* lanes = offers(own);
    const int lane = threadIdx.x % 32;
    for (int n = 0; n < 4; ++n)
        for (int k = 0, column = lane % 4 * 2 + n % 2; k < 8 * EACH; ++k) {
            const int holder = k / EACH % 4, half = k / (4 * EACH);
            sums[n] += lanes[lane / 4 * 4 + holder].at[n / 2 + half * 2][k % EACH] * lanes[column * 4 + holder].at[4 + half][k % EACH];
        }
}

// Hopper's products read shared memory as late as they may, and only what was published to them.
namespace products {
static std::vector<std::function<void()>> started[256];
static bool published[256];
}  // namespace products

inline void publish_copies() { products::published[threadIdx.x] = true; }
inline void begin_products() { fibers::divergent |= !std::exchange(products::published[threadIdx.x], false); }
inline void end_products() {}
[[gnu::noinline]] static void await_products() {
    for (auto& product : std::exchange(products::started[threadIdx.x], {})) product();
}
template <class Sum> void pin(Sum&) {}

template <class T, class Sum, int ACROSS> [[gnu::noinline]] void start_product(T, Sum (&sums)[ACROSS][4], const void* a, const void* b) {
    static_assert(ACROSS == 8 || ACROSS == 16);
    fibers::divergent |= (size_t(a) | size_t(b)) & 0x39F;  // On eight rows' boundary, but for the depth.
    const int thread = threadIdx.x % 128;
    products::started[threadIdx.x].push_back([=, &sums] {
        auto at = [](const void* rows, int row, int k) {
            const size_t address = size_t(rows) + 128 * row + k * sizeof(T);
            return number_in(*reinterpret_cast<const T*>(address ^ (address >> 3 & 0x70)));
        };
        constexpr int DEPTH = 32 / sizeof(T);
        Sum left[2][DEPTH];
        for (int n = 0; n < 2 * DEPTH; ++n) left[n / DEPTH][n % DEPTH] = at(a, thread / 32 * 16 + thread % 32 / 4 + n / DEPTH * 8, n % DEPTH);
        for (int n = 0; n < 2 * ACROSS; ++n)
            for (int k = 0; k < DEPTH; ++k) {
                const Sum right = at(b, n / 2 * 8 + thread % 4 * 2 + n % 2, k);
                sums[n / 2][n % 2] += left[0][k] * right, sums[n / 2][2 + n % 2] += left[1][k] * right;
            }
    });
}
