#include "kernels/host/machine.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "kernels/numerics/scalar.h"

// Reads a cgroup limit, "AMOUNT" or "AMOUNT PERIOD", and rounds it up. Returns INT64_MAX if there is none.
static int64_t cgroup_limit(const char *path) {
    char line[64] = "";
    FILE *file = fopen(path, "r");
    if (!file) return INT64_MAX;
    if (!fgets(line, sizeof line, file)) line[0] = '\0';
    fclose(file);
    char *rest;
    const int64_t amount = strtoll(line, &rest, 10);
    return amount > 0 ? ceil_div(amount, max_i64(1, strtoll(rest, NULL, 10))) : INT64_MAX;
}

int machine_cores(void) {
    int64_t cores = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
#endif
    return (int)max_i64(1, min_i64(cores, cgroup_limit("/sys/fs/cgroup/cpu.max")));
}

int machine_first_core(void) {
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 0;
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed)) return core;
#endif
    return 0;
}

int64_t machine_memory_bytes(void) {
    int64_t bytes = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur < (rlim_t)bytes) bytes = (int64_t)limit.rlim_cur;
    return min_i64(bytes, cgroup_limit("/sys/fs/cgroup/memory.max"));
}
