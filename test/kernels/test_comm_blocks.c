// These tests cover the arithmetic before and after a collective, and work on the side stream.
#include "test/kernels/rig.h"

TEST(rows_are_summed_in_fp32) {
    enum { ROWS = 3, COLS = 70001 };
    const double *values = host_random(ROWS * COLS, 1, FORMAT_BF16);
    const Tensor in = device_tensor(values, ROWS, COLS, FORMAT_BF16);
    float *sums = device_floats(NULL, COLS);
    backend->sum_rows(backend, sums, &in);
    double *want = host_zeros(COLS);
    for (int i = 0; i < ROWS * COLS; i++) want[i % COLS] = (float)(want[i % COLS] + values[i]);
    assert_floats_near("sums", sums, COLS, want, 0);
}

TEST(each_block_has_the_smallest_power_of_two_that_clips_nothing) {
    enum { BLOCKS = 300, COUNT = BLOCKS * COMM_BLOCK };
    double *values = host_random(COUNT, 1, FORMAT_FP32), *want = host_zeros(COUNT);
    for (int i = 0; i < COUNT; i++)
        values[i] = i < COMM_BLOCK ? 0 : ldexp(values[i], i / COMM_BLOCK % 60 - 40);
    values[COMM_BLOCK + 5] = -448;
    values[2 * COMM_BLOCK + 77] = 449;
    for (int first = 0; first < COUNT; first += COMM_BLOCK) {
        double block_scale = 0x1p-100;
        for (int i = first; i < first + COMM_BLOCK; i++)
            while (fabs(values[i]) > 448 * block_scale) block_scale *= 2;
        for (int i = first; i < first + COMM_BLOCK; i++)
            want[i] = block_scale * rounded(FORMAT_E4M3, values[i] / block_scale);
    }
    CommBlock *blocks = device_copy(host_zeros(COUNT), BLOCKS * sizeof *blocks);
    const Tensor out = device_tensor(NULL, 1, COUNT, FORMAT_BF16);
    backend->encode_comm_blocks(backend, blocks, device_floats(values, COUNT), BLOCKS);
    backend->decode_comm_blocks(backend, out.data, blocks, BLOCKS);
    assert_memory_equal(tensor_values(&out), want, COUNT * sizeof *want);
}

TEST(a_copy_of_rows_leaves_the_other_columns_and_can_repeat_a_row) {
    enum { ROWS = 4001, FROM_COLS = 45, TO_COLS = 41, COLS = 37, FROM_COL = 5, TO_COL = 3, BYTES = 2 };
    const double *values = host_random(ROWS * FROM_COLS, 1, FORMAT_BF16);
    const Tensor from = device_tensor(values, ROWS, FROM_COLS, FORMAT_BF16);
    for (int stride = 0; stride <= FROM_COLS; stride += FROM_COLS) {
        double *want = host_random(ROWS * TO_COLS, 1, FORMAT_BF16);
        const Tensor to = device_tensor(want, ROWS, TO_COLS, FORMAT_BF16);
        const RowCopy copy = {.to = tensor_at(&to, 0, TO_COL),
                              .from = tensor_at(&from, 0, FROM_COL),
                              .rows = ROWS,
                              .bytes = COLS * BYTES,
                              .to_stride = TO_COLS * BYTES,
                              .from_stride = stride * BYTES};
        backend->copy_rows(backend, &copy);
        for (int i = 0; i < ROWS * COLS; i++)
            want[i / COLS * TO_COLS + TO_COL + i % COLS] = values[i / COLS * stride + FROM_COL + i % COLS];
        assert_memory_equal(tensor_values(&to), want, ROWS * TO_COLS * sizeof *want);
    }
}

static void copy_second_to_third(void *three) {
    backend->copy(backend, (float *)three + 2, (float *)three + 1, 4);
}

static void chain_through_the_side(void *four) {
    float *f = four;
    backend->copy(backend, f + 1, f, 4);
    backend->on_side_stream(backend, copy_second_to_third, f);
    backend->join_side_stream(backend);
    backend->copy(backend, f + 3, f + 2, 4);
}

TEST(side_stream_work_follows_what_came_before_and_is_done_at_the_join) {
    float *four = device_floats(NULL, 4);
    for (int run = 1; run <= 3; run++) {
        backend->upload(backend, four, &(float){(float)run}, sizeof(float));
        backend->replay(backend, 0, chain_through_the_side, four);
        assert_exactly(float_values(four, 4)[3], run);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(rows_are_summed_in_fp32),
        RIG_TEST(each_block_has_the_smallest_power_of_two_that_clips_nothing),
        RIG_TEST(a_copy_of_rows_leaves_the_other_columns_and_can_repeat_a_row),
        RIG_TEST(side_stream_work_follows_what_came_before_and_is_done_at_the_join),
    };
    return rig_run("communication", tests, LENGTH(tests));
}
