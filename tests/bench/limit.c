// Print the bytes a second that all cores can read from memory, and their multiply-adds a second.

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
typedef float vec __attribute__((vector_size(4 * LANES)));

#define BYTES (200L << 20)  // about the model's, so that caches help both alike
#define STREAMS 9
#define CHAINS 12  // enough to hide a multiply-add's latency
#define TURNS 20000000L

volatile float sink;

static double read_s(const vec *memory) {
    double began = omp_get_wtime();
#pragma omp parallel
    {
        long length = BYTES / sizeof(vec) / STREAMS / omp_get_num_threads();
        const vec *own = memory + omp_get_thread_num() * STREAMS * length;
        vec sums[STREAMS] = {0};
        for (long i = 0; i < length; i++)
            for (int s = 0; s < STREAMS; s++) {
                __builtin_prefetch((const char *)(own + s * length + i) + 768);
                sums[s] += own[s * length + i];
            }
        for (int s = 0; s < STREAMS; s++)
            for (int lane = 0; lane < LANES; lane++) sink = sums[s][lane];
    }
    return omp_get_wtime() - began;
}

static double multiply_s(void) {
    double began = omp_get_wtime();
#pragma omp parallel
    {
        vec sums[CHAINS], factor = (vec){0} + sink;
        for (int c = 0; c < CHAINS; c++) sums[c] = factor + (float)c;
        for (long turn = 0; turn < TURNS; turn++)
            for (int c = 0; c < CHAINS; c++) sums[c] = sums[c] * factor + factor;
        for (int c = 0; c < CHAINS; c++)
            for (int lane = 0; lane < LANES; lane++) sink = sums[c][lane] * 0;
    }
    return omp_get_wtime() - began;
}

int main(void) {
    vec *memory = aligned_alloc(2 << 20, BYTES);
    madvise(memory, BYTES, MADV_HUGEPAGE);
    for (long i = 0; i < BYTES / (long)sizeof(vec); i++) memory[i] = (vec){0} + 1e-9f;

    double reading = 0, multiplying = 0;
    for (int i = 0; i < 100; i++) reading += read_s(memory) / 100;
    for (int i = 0; i < 10; i++) multiplying += multiply_s() / 10;
    printf("%g %g\n", BYTES / reading, omp_get_max_threads() * TURNS * CHAINS * LANES / multiplying);
}
