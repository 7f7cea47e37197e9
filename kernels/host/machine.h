// These report what the process may use, given its affinity mask, its cgroups and its own limits.
#pragma once

#include <stdint.h>

int machine_cores(void);
int machine_first_core(void);

typedef struct {
    int64_t limit;
    int64_t held; // The process already has this much of it.
} MachineMemory;

// Returns the tightest limit, when `sharers` processes divide the machine's memory between them.
MachineMemory machine_memory(int sharers);

// A limit that is not set is INT64_MAX.
typedef struct {
    int64_t memory_bytes, cores;
} CgroupLimits;

// Returns the tightest limits of the process's own cgroups and their parents, in version 1 or 2.
// `root` is the folder that holds proc/ and sys/, which is "" outside the tests.
CgroupLimits machine_cgroup_limits(const char *root);
