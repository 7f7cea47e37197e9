// Which back end a process gets.
#pragma once

#include "kernels/backend.h"
#include "src/settings/settings.h"

// Collective: all ranks get the same kind of device, connected. It writes what it settles back into the
// settings. The back end may be there to close even if this fails.
bool device_open(Backend **, Settings *, Error *);

// What this rank may use on the host, whatever the device: --threads, or its share of the cores.
int host_threads(void);
