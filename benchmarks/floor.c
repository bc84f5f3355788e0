/* Measures this machine's limits with all threads at work.
 *   floor THREADS         prints float32 operations per second, from fused multiply-adds
 *   floor THREADS BYTES   prints bytes per second over that much memory, the better of reading and copying
 *   floor THREADS int8    prints operations per second, from the CPU's dot product of bytes; 0 if it has none
 *   floor THREADS bf16    the same for bfloat16
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#ifdef __aarch64__
#define CHAINS 24 /* independent sums: enough to hide the latency of every multiplier, few enough for registers */
#else
#define CHAINS 12
#endif
#define TRIALS 12
#define TRIAL_BYTES (32 << 20)
#define TRIAL_STEPS 500000

/* Each instruction, and the products that it adds to a lane. */
#if defined(__AVX512VNNI__)
#define INT8_DOT "vpdpbusd %1, %1, %0", 4
#elif defined(__AVXVNNI__)
#define INT8_DOT "%{vex%} vpdpbusd %1, %1, %0", 4
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#define INT8_DOT "smmla %0.4s, %1.16b, %1.16b", 8
#elif defined(__ARM_FEATURE_DOTPROD)
#define INT8_DOT "sdot %0.4s, %1.16b, %1.16b", 4
#else
#define INT8_DOT "", 0
#endif
#if defined(__AVX512BF16__)
#define BF16_DOT "vdpbf16ps %1, %1, %0", 2
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define BF16_DOT "bfmmla %0.4s, %1.8h, %1.8h", 4
#else
#define BF16_DOT "", 0
#endif
#ifdef __aarch64__
#define VECTOR "w"
#else
#define VECTOR "x"
#endif

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef unsigned words __attribute__((vector_size(VECTOR_BYTES)));

static int threads;
static size_t vectors; /* in each thread's share of the memory, a multiple of 8; 0 to measure arithmetic */
static atomic_int arrivals;
static double best;
static volatile float factor = 0.5f;
static _Thread_local volatile floats float_sink;
static _Thread_local volatile words word_sink;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void meet(void) {
    int goal = (atomic_fetch_add(&arrivals, 1) / threads + 1) * threads;
    while (atomic_load(&arrivals) < goal) {}
}

/* This and the next three return how much one thread did. */
static double multiply_add(void) {
    floats sums[CHAINS], scale = (floats){0} + factor;
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = scale + (float)chain;
    for (int step = 0; step < TRIAL_STEPS; step++)
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * scale + scale;
    for (int chain = 0; chain < CHAINS; chain++) float_sink = sums[chain];
    return 2.0 * TRIAL_STEPS * CHAINS * VECTOR_BYTES / sizeof(float);
}

#define DOTS(name, ...) DOTS_OF(name, __VA_ARGS__)
#define DOTS_OF(name, instruction, products)                                                \
    static double name(void) {                                                              \
        floats sums[CHAINS], operand = (floats){0} + factor;                                \
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = operand + (float)chain;  \
        for (int step = 0; step < TRIAL_STEPS; step++)                                      \
            _Pragma("GCC unroll 24") for (int chain = 0; chain < CHAINS; chain++) {         \
                floats sum = sums[chain]; /* or GCC keeps the array in memory */            \
                __asm__(instruction : "+" VECTOR(sum) : VECTOR(operand));                   \
                sums[chain] = sum;                                                          \
            }                                                                               \
        for (int chain = 0; chain < CHAINS; chain++) float_sink = sums[chain];              \
        return 2.0 * products * TRIAL_STEPS * CHAINS * VECTOR_BYTES / sizeof(float);        \
    }
DOTS(int8_dots, INT8_DOT)
DOTS(bf16_dots, BF16_DOT)

static double (*arithmetic)(void) = multiply_add;

static double stream(words *memory, int copy) {
    size_t passes = 1 + TRIAL_BYTES / (vectors * VECTOR_BYTES), half = vectors / 2;
    for (size_t pass = 0; pass < passes; pass++) {
        words sums[4] = {0};
        if (copy)
            for (size_t at = 0; at < half; at++) memory[half + at] = memory[at] + 1;
        else
            for (size_t at = 0; at < vectors; at += 4)
                for (int lane = 0; lane < 4; lane++) sums[lane] ^= memory[at + lane];
        word_sink = sums[0] ^ sums[1] ^ sums[2] ^ sums[3];
        __asm__ volatile("" : : "r"(memory) : "memory"); /* every pass must happen */
    }
    return (double)passes * vectors * VECTOR_BYTES;
}

static void *work(void *is_first) {
    words *memory = NULL;
    if (vectors) {
        if (!(memory = aligned_alloc(64, vectors * VECTOR_BYTES))) exit(1);
        memset(memory, 1, vectors * VECTOR_BYTES);
    }
    for (int trial = 0; trial < TRIALS; trial++) {
        meet();
        double start = now();
        meet(); /* no thread starts before the clock does */
        double amount = vectors ? stream(memory, trial >= TRIALS / 2) : arithmetic();
        meet();
        double rate = threads * amount / (now() - start);
        if (is_first && rate > best) best = rate;
    }
    free(memory);
    return NULL;
}

int main(int count, char **arguments) {
    if (count < 2 || (threads = atoi(arguments[1])) < 1) return 2;
    if (count > 2 && !strcmp(arguments[2], "int8")) arithmetic = int8_dots;
    else if (count > 2 && !strcmp(arguments[2], "bf16")) arithmetic = bf16_dots;
    else if (count > 2) vectors = (strtoull(arguments[2], NULL, 10) / threads / VECTOR_BYTES / 8 + 1) * 8;
    pthread_t others[threads];
    for (int index = 1; index < threads; index++)
        if (pthread_create(&others[index], NULL, work, NULL)) return 1;
    work(&best);
    for (int index = 1; index < threads; index++) pthread_join(others[index], NULL);
    printf("%g\n", best);
    return 0;
}
