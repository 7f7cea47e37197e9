// This is all that ranks.c needs of MPI. In a build without MPI, `mpi_start` refuses a second process.
#pragma once

#include "src/ranks/ranks.h"

// Fills in `ranks`. `expected` is the launcher's count of processes, or 0 if it gave none.
bool mpi_start(int expected, Error *);
void mpi_finish(void);
void mpi_abort(int status);
void mpi_broadcast(void *bytes, int64_t count, int from);
