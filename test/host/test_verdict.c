// The verdict on gaps that are given, over several seeds.
#include "src/report/verdict.h"
#include "test/unit.h"

enum { MOST_SEEDS = 12 };

static RunSummary run_ending_at(double loss) {
    RunSummary run = summary_begin("any", 1, 0);
    summary_add(&run, &(StepReport){.loss = loss});
    run.first_loss = 4;
    return run;
}

// fp32's losses are 2, 2 + step, 2 + 2 * step and so on.
static void judge_gaps(Judgement *judgements, const double *gaps, int count, double step) {
    static RunSummary runs[MOST_SEEDS], baselines[MOST_SEEDS];
    for (int i = 0; i < count; i++) {
        baselines[i] = run_ending_at(2 + i * step);
        runs[i] = run_ending_at(2 + i * step + gaps[i]);
    }
    judge_seeds(judgements, runs, count, baselines, count, 1);
}

static Verdict verdict_of(const double *gaps, int count, double step) {
    Judgement judgements[MOST_SEEDS];
    judge_gaps(judgements, gaps, count, step);
    return judgements[0].verdict;
}
#define VERDICT(step, ...) verdict_of((double[]){__VA_ARGS__}, LENGTH(((double[]){__VA_ARGS__})), step)

TEST(one_seed_tells_only_a_small_or_a_large_gap) {
    assert_int_equal(VERDICT(0, 0.02), VERDICT_OK);
    assert_int_equal(VERDICT(0, 0.06), VERDICT_UNCLEAR);
    assert_int_equal(VERDICT(0, 0.11), VERDICT_WORSE);
}

static RunSummary run_with_a_hump(double height, double end) {
    RunSummary run = summary_begin("any", 1, 0);
    for (int step = 0; step < 200; step++)
        summary_add(&run, &(StepReport){.loss = step < 60 ? 4 - step / 30.0 : step < 120 ? 2 + height : end});
    return run;
}

static Verdict verdict_alone(RunSummary run, RunSummary baseline) {
    Judgement judgement;
    judge_seeds(&judgement, &run, 1, &baseline, 1, 1);
    return judgement.verdict;
}

TEST(one_seed_of_a_chaotic_baseline_gives_no_verdict) {
    assert_int_equal(verdict_alone(run_with_a_hump(0, 2.3), run_with_a_hump(0, 2)), VERDICT_WORSE);
    assert_int_equal(verdict_alone(run_with_a_hump(9, 2.3), run_with_a_hump(0, 2)), VERDICT_WORSE);
    assert_int_equal(verdict_alone(run_with_a_hump(9, 2.3), run_with_a_hump(9, 2)), VERDICT_UNCLEAR);
    assert_int_equal(verdict_alone(run_with_a_hump(9, 2), run_with_a_hump(9, 2)), VERDICT_UNCLEAR);
}

TEST(one_seed_is_not_worse_with_equal_validation_losses) {
    RunSummary run = run_ending_at(2.3), baseline = run_ending_at(2);
    run.val_loss = baseline.val_loss = 2.1;
    assert_int_equal(verdict_alone(run, baseline), VERDICT_UNCLEAR);
    run.val_loss = 2.4;
    assert_int_equal(verdict_alone(run, baseline), VERDICT_WORSE);
}

TEST(a_branch_s_lucky_first_batch_is_no_divergence) {
    RunSummary run = run_ending_at(2.3);
    run.first_loss = 2;
    assert_true(run_diverged(&run));
    run.start.usual_loss = 2.32;
    assert_false(run_diverged(&run));
}

TEST(more_seeds_settle_what_two_cannot) {
    assert_int_equal(VERDICT(0.005, 0.03, 0.05), VERDICT_UNCLEAR);
    assert_int_equal(VERDICT(0.005, 0.03, 0.05, 0.04, 0.04), VERDICT_WORSE);
    assert_int_equal(VERDICT(0.005, -0.01, 0.01), VERDICT_UNCLEAR);
    assert_int_equal(VERDICT(0.005, -0.01, 0.01, 0, 0), VERDICT_OK);
}

TEST(a_sure_gap_within_the_spread_of_the_seeds_is_ok) {
    assert_int_equal(VERDICT(0.01, 0.08, 0.081, 0.079), VERDICT_WORSE);
    assert_int_equal(VERDICT(0.1, 0.08, 0.081, 0.079), VERDICT_OK);
}

TEST(a_seed_that_diverges_clouds_the_others) {
    Judgement j[3];
    judge_gaps(j, (double[]){0, NAN, 0}, 3, 0.01);
    assert_int_equal(j[0].verdict, VERDICT_UNCLEAR);
    assert_int_equal(j[1].verdict, VERDICT_DIVERGED);
    assert_int_equal(j[0].all.verdict, VERDICT_DIVERGED);
    assert_int_equal(j[0].all.seeds, 2);
}

TEST(the_interval_is_students_past_the_table_too) {
    Judgement j[10];
    judge_gaps(j, (double[]){0.3, -0.3, 0.3, -0.3, 0.3, -0.3, 0.3, -0.3, 0.3, -0.3}, 10, 0);
    assert_near(j[0].all.high, 2.2622 * 0.1, 1e-4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_seed_tells_only_a_small_or_a_large_gap),
        cmocka_unit_test(one_seed_of_a_chaotic_baseline_gives_no_verdict),
        cmocka_unit_test(one_seed_is_not_worse_with_equal_validation_losses),
        cmocka_unit_test(a_branch_s_lucky_first_batch_is_no_divergence),
        cmocka_unit_test(more_seeds_settle_what_two_cannot),
        cmocka_unit_test(a_sure_gap_within_the_spread_of_the_seeds_is_ok),
        cmocka_unit_test(a_seed_that_diverges_clouds_the_others),
        cmocka_unit_test(the_interval_is_students_past_the_table_too),
    };
    return cmocka_run_group_tests_name("verdict", tests, NULL, NULL);
}
