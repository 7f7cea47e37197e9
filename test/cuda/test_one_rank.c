// This tests NCCL without MPI. With a single rank, each collective is a copy.
#include <stdlib.h>

#include "test/kernels/rig.h"

enum { COUNT = 70001, BYTES = COUNT * sizeof(float), STATUS_SKIPPED = 77 };

static void gather_from_one(Collectives *host, void *all, const void *mine, int64_t bytes) {
    (void)host;
    memcpy(all, mine, (size_t)bytes);
}

// Each collective reads what the one before it wrote.
typedef struct {
    float *input, *reduced, *gathered, *received, *largest, *output;
} Chain;

static void run_collectives(void *chain) {
    const Chain *c = chain;
    Collectives *network = backend->collectives;
    network->reduce_scatter(network, c->reduced, c->input, COUNT);
    network->all_gather(network, c->gathered, c->reduced, BYTES);
    network->all_to_all(network, c->received, c->gathered, BYTES);
    network->all_max(network, (uint32_t *)c->largest, (const uint32_t *)c->received);
}

// Runs the collectives on the side stream, as a step does to exchange its gradients.
static void on_side_stream(void *chain) {
    const Chain *c = chain;
    backend->on_side_stream(backend, run_collectives, chain);
    backend->join_side_stream(backend);
    backend->copy(backend, c->output, c->received, BYTES);
}

static Chain connected_chain(void) {
    Collectives host = {.rank = 0, .ranks = 1, .all_gather = gather_from_one};
    Error error;
    if (!backend->collectives && !backend->connect(backend, &host, &error)) {
        if (error.status != STATUS_BAD_INPUT) fail_msg("%s", error.message);
        puts("no NCCL in this build");
        exit(STATUS_SKIPPED);
    }
    return (Chain){.input = device_floats(NULL, COUNT),
                   .reduced = device_floats(NULL, COUNT),
                   .gathered = device_floats(NULL, COUNT),
                   .received = device_floats(NULL, COUNT),
                   .largest = device_floats(NULL, 1),
                   .output = device_floats(NULL, COUNT)};
}

// The first replay runs directly, the second is captured, and the others launch the graph.
TEST(new_values_pass_through_every_collective_in_and_out_of_a_graph) {
    Chain chain = connected_chain();
    for (int replay = 0; replay < 4; replay++) {
        const double *values = host_random(COUNT, 1, FORMAT_FP32);
        backend->copy(backend, chain.input, device_floats(values, COUNT), BYTES);
        backend->replay(backend, 0, on_side_stream, &chain);
        assert_floats_near("output", chain.output, COUNT, values, 0);
        assert_floats_near("largest", chain.largest, 1, values, 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(new_values_pass_through_every_collective_in_and_out_of_a_graph),
    };
    return rig_run("one rank", tests, LENGTH(tests));
}
