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

// From Hopper on, a kernel starts while the one before it still runs. Until it has called this, it
// may read only constants. Then the next may start in turn.
__device__ inline void await_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A hint: bring whole chunks into the L2 cache.
__device__ inline void prefetch(const void* from, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

__device__ inline void* shared_memory() {
    extern __shared__ __align__(128) char memory[];
    return memory;
}
__device__ inline unsigned shared_address(const void* at) { return unsigned(__cvta_generic_to_shared(at)); }

// Sixteen bytes at once. Written in C++, the compiler takes such a load apart.
__device__ inline void load_chunk(unsigned (&out)[4], const void* from) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "l"(from));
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

#endif
