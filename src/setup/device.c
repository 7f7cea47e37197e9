#include "src/setup/device.h"

#include <stdlib.h>

#include "kernels/host/machine.h"
#include "src/ranks/ranks.h"

static int64_t given_threads; // by --threads

int host_threads(void) {
    return (int)(given_threads ? given_threads : max_i64(1, machine_cores() / ranks.core_sharers));
}

static bool open_gpu(Backend **backend, Error *error) {
    if (ranks_agree(cuda_backend_open(backend, ranks.local_rank, error), error)) return true;
    if (*backend) (*backend)->close(*backend);
    *backend = NULL;
    return false;
}

// Whoever has a driver expects the GPU, unless they have hidden it with an empty CUDA_VISIBLE_DEVICES.
static bool try_gpu(Backend **backend) {
    Error cause;
    if (open_gpu(backend, &cause)) return true;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (ranks_any((!visible || *visible) && cuda_driver_present()) && ranks_leads())
        fprintf(stderr, "warning --device auto takes the CPU: %s\n", error_line(&cause));
    return false;
}

static bool open_cpu(Backend **backend, const Settings *s, Error *error) {
    if (!ranks_agree(cpu_backend_open(backend, s->isa, host_threads(), error), error)) return false;
    (*backend)->memory_bytes /= ranks.local_count;
    return true;
}

// `auto` takes GPUs if every rank has one, unless the CPU's instruction set is named.
static bool open_backend(Backend **backend, const Settings *s, Error *error) {
    const bool names_isa = strcmp(s->isa, "auto") != 0;
    if (strcmp(s->device, "cuda") == 0) {
        if (names_isa && settings_source(s, s->isa) >= settings_source(s, s->device) &&
            settings_source(s, s->isa) != FROM_SAVED)
            return BAD_INPUT(error, "--isa %s is the CPU's, and has no use with --device cuda", s->isa);
        return open_gpu(backend, error);
    }
    const bool wants_isa = names_isa && settings_source(s, s->isa) >= settings_source(s, s->device);
    return (strcmp(s->device, "auto") == 0 && !wants_isa && try_gpu(backend)) || open_cpu(backend, s, error);
}

bool device_open(Backend **opened, Settings *s, Error *error) {
    *opened = NULL;
    given_threads = s->threads;
    if (!open_backend(opened, s, error)) return false;
    Backend *backend = *opened;
    if (ranks.host && !backend->connect(backend, ranks.host, error)) return ranks_abort(error);
    // A count that was only the other device's default does not carry over.
    if (!settings_given(s, &s->count_every) ||
        (settings_source(s, &s->count_every) == FROM_SAVED && settings_source(s, s->device) != FROM_SAVED &&
         s->count_every == 1))
        s->count_every = backend->count_every;
    snprintf(s->device, sizeof s->device, "%s", backend->device);
    snprintf(s->isa, sizeof s->isa, "%s", backend->isa);
    s->threads = backend->threads;
    return true;
}
