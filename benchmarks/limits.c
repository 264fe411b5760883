// Prints how fast THREADS threads can read memory, and multiply-add float32 values, in bytes and operations a second.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__AVX512F__)
#define WIDTH 64
#elif defined(__AVX2__)
#define WIDTH 32
#else
#define WIDTH 16
#endif
#define STREAMS 4
#define CHAINS 12
#define TURNS 20000000

typedef float Floats __attribute__((vector_size(WIDTH)));
typedef long Longs __attribute__((vector_size(WIDTH)));
static volatile float sink;

static double read_rate(const Longs *memory, size_t bytes, int threads) {
    size_t length = bytes / WIDTH / threads / STREAMS;
    double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        const Longs *own = memory + omp_get_thread_num() * length * STREAMS;
        Longs sum = {0};
        for (size_t i = 0; i < length; i++)
            for (int stream = 0; stream < STREAMS; stream++) sum += own[stream * length + i];
        for (size_t lane = 0; lane < WIDTH / sizeof(long); lane++) sink = sum[lane];
    }
    return bytes / (omp_get_wtime() - start);
}

static double arithmetic_rate(int threads) {
    double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        Floats chains[CHAINS], half = (Floats){0} + (0.5f + 0 * sink);
        for (int chain = 0; chain < CHAINS; chain++) chains[chain] = half + (float)chain;
        for (long turn = 0; turn < TURNS; turn++)
#pragma GCC unroll 12
            for (int chain = 0; chain < CHAINS; chain++) chains[chain] = chains[chain] * half + half;
#pragma GCC unroll 12
        for (int chain = 1; chain < CHAINS; chain++) chains[0] += chains[chain];
        for (int lane = 0; lane < WIDTH / 4; lane++) sink = chains[0][lane];
    }
    return 2.0 * WIDTH / 4 * CHAINS * TURNS * threads / (omp_get_wtime() - start);
}

int main(int count, char **arguments) {
    int threads = count > 1 ? atoi(arguments[1]) : 1;
    size_t bytes = 400000000;
    Longs *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return 1;
    madvise(memory, bytes, MADV_HUGEPAGE);
    memset(memory, 1, bytes);
    double reading = 0, arithmetic = 0;
    for (int repeat = 0; repeat < 40; repeat++) {
        double rate = read_rate(memory, bytes, threads);
        reading = rate > reading ? rate : reading;
        rate = repeat % 5 ? 0 : arithmetic_rate(threads);
        arithmetic = rate > arithmetic ? rate : arithmetic;
    }
    printf("%.0f %.0f\n", reading, arithmetic);
}
