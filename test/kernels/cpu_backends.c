// Every instruction set of the CPU back end, and AVX-512's 16-lane shapes in portable code.
#include "kernels/cpu/cpu.h"
#include "test/kernels/rig.h"

bool test_backend_open(int index, Backend **opened, const char **name) {
    static const char *const NAMES[] = {"portable", "lanes16", "avx2", "avx512", "neon"};
    if (index == LENGTH(NAMES)) return false;
    *name = NAMES[index];
    const bool lanes16 = strcmp(*name, "lanes16") == 0;
    Error error;
    if (!cpu_backend_open(opened, lanes16 ? "portable" : *name, 3, &error))
        *opened = NULL;
    else if (lanes16)
        cpu_operations_lanes16(*opened);
    return true;
}
