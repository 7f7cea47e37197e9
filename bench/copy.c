// The ceiling of every kernel that only moves data: a copy from one half of the gradients to the other.
#include "bench/harness.h"

static int64_t gradient_bytes(const Trainer *t) { return t->model.parameter_count * (int64_t)sizeof(float); }

static void copy_gradients(void *trainer) {
    const Trainer *t = trainer;
    char *gradients = (char *)t->model.gradients;
    t->backend->copy(t->backend, gradients + gradient_bytes(t) / 2, gradients, gradient_bytes(t) / 2);
}

static void time_copy(cJSON *line, Trainer *t, double seconds) {
    cJSON_AddNumberToObject(line, "bytes", (double)gradient_bytes(t));
    cJSON_AddNumberToObject(line, "ms", ms_of(as_gpu(t->backend), copy_gradients, t, seconds));
}

int main(int argc, char **argv) { return measure_recipes(argv + (argc > 0), time_copy, true); }
