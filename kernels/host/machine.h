// These report what the process may use, given its affinity mask, its container's quotas and its own limits.
#pragma once

#include <stdint.h>

int machine_cores(void);
int machine_first_core(void);
int64_t machine_memory_bytes(void);
