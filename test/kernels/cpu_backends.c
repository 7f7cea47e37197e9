// The tests run on every instruction set of the CPU back end.
// Where "lanes16" is built in, they also run on AVX-512's shapes in portable code.
#include "kernels/cpu/cpu.h"
#include "test/kernels/rig.h"

bool test_backend_open(int index, Backend **opened, const char **name) {
    static const char *const NAMES[] = {"portable", "avx2", "avx512", "neon"};
    Error error;
#ifdef WITH_LANES16
    if (index == LENGTH(NAMES)) {
        *name = "lanes16";
        if (cpu_backend_open(opened, "portable", 3, &error))
            cpu_operations_lanes16(*opened);
        else
            *opened = NULL;
        return true;
    }
#endif
    if (index >= LENGTH(NAMES)) return false;
    *name = NAMES[index];
    if (!cpu_backend_open(opened, *name, 3, &error)) *opened = NULL;
    return true;
}

// A CPU treats all sizes alike, and this one gives each thread work.
int64_t test_backend_large_tensor(void) { return 200000; }

bool test_backend_is_idle(void) { return !backend->asynchronous; }
