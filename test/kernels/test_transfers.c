// These tests move data and work between the host and a back end that may run behind it.
#include "test/kernels/rig.h"

TEST(an_upload_is_taken_at_once_however_many_are_queued) {
    enum { COUNT = 40 };
    double *want = host_zeros(COUNT);
    float *array = device_floats(NULL, COUNT), reused;
    for (int i = 0; i < COUNT; i++) {
        want[i] = reused = (float)i;
        backend->upload(backend, array + i, &reused, sizeof reused);
    }
    assert_floats_near("array", array, COUNT, want, 0);
}

TEST(an_upload_of_many_megabytes) {
    enum { COUNT = 5000011 };
    const double *values = host_random(COUNT, 1, FORMAT_FP32);
    assert_floats_near("array", device_floats(values, COUNT), COUNT, values, 0);
}

static void finish_step(void *block) {
    backend->finish_step(backend, block, &(StepRules){.schedule = {.lr = 1, .warmup = 8}});
}

TEST(each_replay_runs_once_and_each_record_arrives) {
    const StepState first = {.scaler.scale = 1, .lr_factor = 1};
    StepBlock block = {.step = device_copy(&first, sizeof first)};
    for (int step = 1; step <= 6; step++) {
        backend->replay(backend, 0, finish_step, &block);
        backend->post(backend, step % MAILBOXES, &block.step->record);
        if (step == 1) continue;
        StepRecord record;
        Error error;
        assert_true(backend->collect(backend, (step - 1) % MAILBOXES, &record, &error));
        assert_exactly(record.lr, (step - 1) / 8.0);
    }
}

// A GPU is still busy with these fills when the host has queued them.
TEST(synchronize_returns_only_when_all_work_has_run) {
    enum { COUNT = 5000000, FILLS = 50 };
    float *array = device_floats(NULL, COUNT);
    for (int i = 0; i < FILLS; i++) backend->zero(backend, array, COUNT * sizeof *array);
    Error error;
    assert_true(backend->synchronize(backend, &error));
    assert_true(test_backend_is_idle());
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(an_upload_is_taken_at_once_however_many_are_queued),
        RIG_TEST(an_upload_of_many_megabytes),
        RIG_TEST(each_replay_runs_once_and_each_record_arrives),
        RIG_TEST(synchronize_returns_only_when_all_work_has_run),
    };
    return rig_run("transfers", tests, LENGTH(tests));
}
