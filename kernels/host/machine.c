#include "kernels/host/machine.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "kernels/numerics/scalar.h"

enum { PATH_ROOM = 4096 };

// Reads the first `count` numbers of a file. One that is missing, or is a word such as "max", comes out as 0.
static void read_numbers(int64_t *numbers, int count, const char *folder, const char *name) {
    char path[2 * PATH_ROOM], line[256] = "", *rest = line;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "r");
    if (file && !fgets(line, sizeof line, file)) line[0] = '\0';
    if (file) fclose(file);
    for (int i = 0; i < count; i++) numbers[i] = strtoll(rest, &rest, 10);
}

// A cgroup of either version has only its own version's files.
static void tighten(CgroupLimits *limits, const char *folder) {
    int64_t memory[2], cpu[2][2]; // A limit on the CPU is a quota and its period.
    read_numbers(&memory[0], 1, folder, "memory.max");
    read_numbers(&memory[1], 1, folder, "memory.limit_in_bytes");
    read_numbers(cpu[0], 2, folder, "cpu.max");
    read_numbers(&cpu[1][0], 1, folder, "cpu.cfs_quota_us");
    read_numbers(&cpu[1][1], 1, folder, "cpu.cfs_period_us");
    for (int i = 0; i < 2; i++) {
        if (memory[i] > 0) limits->memory_bytes = min_i64(limits->memory_bytes, memory[i]);
        if (cpu[i][0] > 0 && cpu[i][1] > 0)
            limits->cores = min_i64(limits->cores, ceil_div(cpu[i][0], cpu[i][1]));
    }
}

// In a container the deeper folders may not be mounted.
// The walk then finds the container's limits at the top.
static void tighten_up_to_the_top(CgroupLimits *limits, const char *root, const char *controllers,
                                  char *group) {
    for (;;) {
        char folder[PATH_ROOM];
        snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, controllers, group);
        tighten(limits, folder);
        char *slash = strrchr(group, '/');
        if (!slash) return;
        *slash = '\0';
    }
}

CgroupLimits machine_cgroup_limits(const char *root) {
    CgroupLimits limits = {INT64_MAX, INT64_MAX};
    char line[PATH_ROOM];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *file = fopen(line, "r");
    while (file &&
           fgets(line, sizeof line, file)) { // A line is "4:cpu,cpuacct:/slurm/job_7", or "0::/job_7".
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (rest) tighten_up_to_the_top(&limits, root, controllers, strsep(&rest, "\n"));
    }
    if (file) fclose(file);
    return limits;
}

int machine_cores(void) {
    int64_t cores = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
#endif
    return (int)max_i64(1, min_i64(cores, machine_cgroup_limits("").cores));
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

MachineMemory machine_memory(int sharers) {
    enum { MAPPED, RESIDENT, OF_FILES, FIGURES };
    int64_t pages[FIGURES];
    read_numbers(pages, FIGURES, "/proc/self", "statm");
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t shared = min_i64(sysconf(_SC_PHYS_PAGES) * page, machine_cgroup_limits("").memory_bytes);
    // The kernel can take back the pages of files, but `ulimit -v` counts everything that is mapped.
    const MachineMemory physical = {shared / sharers, (pages[RESIDENT] - pages[OF_FILES]) * page};
    struct rlimit addresses;
    if (getrlimit(RLIMIT_AS, &addresses) != 0 || addresses.rlim_cur >= INT64_MAX) return physical;
    const MachineMemory mapped = {(int64_t)addresses.rlim_cur, pages[MAPPED] * page};
    return mapped.limit - mapped.held < physical.limit - physical.held ? mapped : physical;
}
