// This prints the FLOP/s of one core on fp32 multiply-adds that touch no memory.
// It needs -O2 -march=native -ffp-contract=fast, so that each becomes one instruction on the widest vector.
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));

// So many independent sums hide the latency of the multiply-add units, and still fit in the registers.
enum { CHAINS = 12, ROUNDS = 30000000 };

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int main(void) {
    volatile Vector unknown = {0}; // The compiler cannot fold what it reads from here.
    Vector sums[CHAINS];
    for (int i = 0; i < CHAINS; i++) sums[i] = unknown;
    const Vector a = unknown + 0.5f, b = unknown + 1;
    const double start = seconds();
    for (int round = 0; round < ROUNDS; round++) {
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * a + b;
    }
    for (int i = 0; i < CHAINS; i++) unknown = sums[i];
    printf("%.0f\n", 2.0 * LANES * CHAINS * ROUNDS / (seconds() - start));
    return 0;
}
