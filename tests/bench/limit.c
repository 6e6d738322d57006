// Print what all cores do in a second: bytes read from memory, and multiply-adds in int16 and float32.

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#ifdef __AVX512BW__
#define LANES 16
#else
#define LANES 8
#endif
typedef float vec __attribute__((vector_size(4 * LANES)));

// In assembly, since a compiler would take the product out of the loop.
#ifdef __AVX512VNNI__
#define ADD_PAIRS "vpdpwssd %2, %2, %0"
#else
#define ADD_PAIRS "vpmaddwd %2, %2, %1; vpaddd %1, %0, %0"
#endif

#define INLINE static inline __attribute__((always_inline))
#define BYTES (200L << 20)  // about the model's, so that caches help both alike
#define STREAMS 9
#define CHAINS 12  // enough to hide a multiply-add's latency
#define TURNS 20000000L

volatile float sink;

// Some cores read fastest when they fetch `far` ahead, into the second cache.
INLINE void read_share(const vec *memory, int far) {
    long length = BYTES / sizeof(vec) / STREAMS / omp_get_num_threads();
    const vec *own = memory + omp_get_thread_num() * STREAMS * length;
    vec sums[STREAMS] = {0};
    for (long i = 0; i < length; i++)
        for (int s = 0; s < STREAMS; s++) {
            const vec *at = own + s * length + i;
            if (far) __builtin_prefetch((const char *)at + 2048, 0, 2);
            else __builtin_prefetch((const char *)at + 768);
            sums[s] += *at;
        }
    for (int s = 0; s < STREAMS; s++)
        for (int lane = 0; lane < LANES; lane++) sink = sums[s][lane];
}

INLINE void multiply_share(int whole) {
    vec sums[CHAINS] = {0}, factor = (vec){0} + sink, product;
    for (long turn = 0; turn < TURNS; turn++)
        _Pragma("GCC unroll 16") for (int c = 0; c < CHAINS; c++) {
            vec sum = sums[c];
            if (whole) __asm__ volatile(ADD_PAIRS : "+x"(sum), "=&x"(product) : "x"(factor));
            else __asm__ volatile("vfmadd231ps %1, %1, %0" : "+x"(sum) : "x"(factor));
            sums[c] = sum;
        }
}

// How many times a second all threads get through `share`.
#define RATE(share, repeats)                                             \
    ({                                                                   \
        double began = omp_get_wtime();                                  \
        for (int i = 0; i < repeats; i++) _Pragma("omp parallel") share; \
        repeats / (omp_get_wtime() - began);                             \
    })

int main(void) {
    vec *memory = aligned_alloc(2 << 20, BYTES);
    madvise(memory, BYTES, MADV_HUGEPAGE);
    for (long i = 0; i < BYTES / (long)sizeof(vec); i++) memory[i] = (vec){0} + 1e-9f;

    double near = RATE(read_share(memory, 0), 100), far = RATE(read_share(memory, 1), 100);
    double whole = RATE(multiply_share(1), 10), floating = RATE(multiply_share(0), 10);
    double lanes = omp_get_max_threads() * TURNS * CHAINS * LANES;
    printf("%g %g %g\n", BYTES * (near > far ? near : far), 2 * lanes * whole, lanes * floating);
}
