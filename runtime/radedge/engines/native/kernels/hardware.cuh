// Every instruction that plain C++ cannot say. The tests' simulator has its own version of this file.
#ifndef RADEDGE_HARDWARE
#define RADEDGE_HARDWARE

struct Half {
    unsigned short bits;
};
struct Bfloat {
    unsigned short bits;
};

__device__ inline float widen(Half value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}
__device__ inline void round_to(Half& out, float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(value)); }
__device__ inline void round_to(Bfloat& out, float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out.bits) : "f"(value)); }

// NaN if either is, unlike fmaxf.
__device__ inline float larger(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// A hint: bring whole chunks into the L2 cache.
__device__ inline void prefetch(const void* from, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

__device__ inline void* shared_memory() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}
__device__ inline unsigned shared_address(const void* at) { return unsigned(__cvta_generic_to_shared(at)); }

// Sixteen bytes at once. Written in C++, the compiler takes such a load apart.
__device__ inline void load_chunk(unsigned (&out)[4], const void* from) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "l"(from));
}

// Loads that stay where they are written, so before await_previous, and leave the L1 cache to others.
// The assembler would move a read-only load (.nc) to after the wait.
__device__ inline void load_early(unsigned (&out)[2], const void* from) {
    asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(out[0]), "=r"(out[1]) : "l"(from));
}
__device__ inline void load_early(unsigned (&out)[4], const void* from) {
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "l"(from));
}

// Starts copying 16 bytes to shared memory, or zeros if they are not `real`.
__device__ inline void start_copy(void* to, const void* from, bool real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(real ? 16 : 0)
                 : "memory");
}
__device__ inline void end_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> __device__ inline void await_groups() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Four 8×8 matrices. Each thread of the warp names one row, and gets two elements of each matrix.
__device__ inline void load_matrices(unsigned (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// A warp adds 16×16 times 16×8 to its sums, which are FP32.
#define MULTIPLY_ADD(Type, name)                                                                               \
    __device__ inline void multiply_add(Type, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 "                                     \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                       \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                   \
    }
MULTIPLY_ADD(Half, "f16")
MULTIPLY_ADD(Bfloat, "bf16")

// The same bytes, as 16×32 times 32×8 in integers.
__device__ inline void multiply_add(signed char, int (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Of an 8×8 matrix that a warp holds as load_matrices gives it.
__device__ inline unsigned transposed(unsigned matrix) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
}

// Two of a word's signed bytes as FP16. A byte under the bits of 1024 adds itself to that number.
__device__ inline unsigned halves_of(unsigned bytes, int pair) {
    unsigned halves = __byte_perm(bytes ^ 0x80808080, 0x64646464, pair ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x64806480));
    return halves;
}

// Only Hopper has the rest: four warps multiply 64 rows by 64 or 128, straight from shared memory, and go
// on meanwhile. Rows are 128 bytes, shuffled as chunk_at does, and one product takes 32 bytes of each.
#if __CUDA_ARCH__ == 900
__device__ inline void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ inline void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }
// Keeps the compiler from moving a use of this sum to before the wait.
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
__device__ inline void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

// A matrix descriptor: the address, 1024 bytes from one eight rows to the next, and the 128-byte swizzle.
__device__ inline unsigned long long descriptor(const void* rows) { return shared_address(rows) >> 4 & 0x3FFF | 0x4000004000010000; }

#define SUMS_4(c, j) c(sums[j][0]), c(sums[j][1]), c(sums[j][2]), c(sums[j][3])
#define SUMS_16(c, j) SUMS_4(c, j), SUMS_4(c, j + 1), SUMS_4(c, j + 2), SUMS_4(c, j + 3)
#define SUMS_32(c, j) SUMS_16(c, j), SUMS_16(c, j + 4)
#define FIRST_32                                                                  \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
    "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SECOND_32                                                                      \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define START_PRODUCT(Type, Sum, c, kind, options)                                                                 \
    __device__ inline void start_product(Type, Sum (&sums)[8][4], const void* a, const void* b) {                  \
        asm volatile("wgmma.mma_async.sync.aligned.m64n64" kind " {" FIRST_32 "}, %32, %33, " options ";"          \
                     : SUMS_32(c, 0) : "l"(descriptor(a)), "l"(descriptor(b)));                                    \
    }                                                                                                              \
    __device__ inline void start_product(Type, Sum (&sums)[16][4], const void* a, const void* b) {                 \
        asm volatile("wgmma.mma_async.sync.aligned.m64n128" kind " {" FIRST_32 ", " SECOND_32 "}, %64, %65, " options ";" \
                     : SUMS_32(c, 0), SUMS_32(c, 8) : "l"(descriptor(a)), "l"(descriptor(b)));                     \
    }
START_PRODUCT(Half, float, "+f", "k16.f32.f16.f16", "1, 1, 1, 0, 0")
START_PRODUCT(Bfloat, float, "+f", "k16.f32.bf16.bf16", "1, 1, 1, 0, 0")
START_PRODUCT(signed char, int, "+r", "k32.s32.s8.s8", "1")
#else
__device__ void publish_copies(), begin_products(), end_products(), await_products();
#endif

#endif
