// The tests run on three simulated GPUs.
// These cover both orders of execution, and the oldest GPU, which emulates the most formats.
#include <stdlib.h>

#include "test/kernels/rig.h"

bool test_backend_open(int index, Backend **opened, const char **name) {
    static const struct {
        const char *name, *sm, *reverse;
    } MACHINES[] = {{"simulated-sm90", "90", "0"},
                    {"simulated-sm100-reversed", "100", "1"},
                    {"simulated-sm75", "75", "0"}};
    if (index == LENGTH(MACHINES)) return false;
    *name = MACHINES[index].name;
    setenv("SIMULATED_SM", MACHINES[index].sm, 1);
    setenv("SIMULATED_REVERSE", MACHINES[index].reverse, 1);
    setenv("SIMULATED_UNGUARDED", "1", 1); // the rig waits thousands of times
    Error error;
    if (cuda_backend_open(opened, 0, &error)) return true;
    puts(error.message);
    exit(1);
}
