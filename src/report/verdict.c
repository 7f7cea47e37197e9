#include "src/report/verdict.h"

// The margin is in nats. It is about twice the range of the default model's final loss between seeds.
#define VERDICT_MARGIN 0.05
#define SMALLEST_GAP 0.01 // No smaller gap is called worse, however sure it is.

static bool cut_short(const RunSummary *run) {
    return run->status != STATUS_DONE && run->status != STATUS_SAFEGUARD;
}

// The loss has to end well above the first, since from trained weights one lucky batch can explain a little.
static bool diverged(const RunSummary *run) {
    return run->status == STATUS_SAFEGUARD ||
           !(summary_final_loss(run) <= 1.1 * run->first_loss + VERDICT_MARGIN);
}

static bool mostly_skipped(const RunSummary *run) { return 2 * run->skipped_steps > run->steps; }

// Its verdict is `ok` if nothing but the gaps can decide it.
static Judgement judge_alone(const RunSummary *run, const RunSummary *baseline) {
    if (cut_short(run)) return (Judgement){.gap = NAN, .verdict = VERDICT_UNCLEAR};
    const bool comparable = baseline && !cut_short(baseline);
    Judgement j = {.gap = comparable ? summary_final_loss(run) - summary_final_loss(baseline) : NAN};
    j.verdict = comparable && !diverged(baseline) ? VERDICT_OK : VERDICT_UNCLEAR;
    if (diverged(run)) j.verdict = VERDICT_DIVERGED;
    return j;
}

// Returns the 97.5th percentile of Student's t. Past the table, the series is within 0.1%.
static double student_t(int freedom) {
    static const double SMALL[] = {12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306};
    const double f = freedom;
    return freedom <= 8 ? SMALL[freedom - 1] : 1.95996 + (2.3723 + (2.8225 + 2.556 / f) / f) / f;
}

// This is Welford's running mean and variance.
typedef struct {
    int count;
    double mean, squares;
} Moments;

static void moments_add(Moments *m, double value) {
    const double before = m->mean;
    m->mean += (value - before) / ++m->count;
    m->squares += (value - before) * (value - m->mean);
}

static double deviation(const Moments *m) { return m->count > 1 ? sqrt(m->squares / (m->count - 1)) : NAN; }

static Verdict verdict_of_gaps(const SeedStatistics *s) {
    if (s->seeds == 0) return VERDICT_UNCLEAR;
    if (s->seeds == 1 && s->mean_gap > 2 * VERDICT_MARGIN) return VERDICT_WORSE;
    if (s->seeds == 1) return s->mean_gap > VERDICT_MARGIN / 2 ? VERDICT_UNCLEAR : VERDICT_OK;
    if (s->low > fmax(s->spread, SMALLEST_GAP)) return VERDICT_WORSE;
    return s->high <= fmax(s->spread, VERDICT_MARGIN) ? VERDICT_OK : VERDICT_UNCLEAR;
}

void judge_seeds(Judgement *judgements, const RunSummary *runs, int count, const RunSummary *baselines,
                 int baseline_count, int64_t stride) {
    Moments gaps = {0}, losses = {0};
    bool any_diverged = false, any_skipped = false;
    for (int seed = 0; seed < count; seed++) {
        const RunSummary *run = &runs[seed * stride],
                         *baseline = seed < baseline_count ? &baselines[seed * stride] : NULL;
        const Judgement j = judge_alone(run, baseline);
        judgements[seed * stride] = j;
        any_diverged |= j.verdict == VERDICT_DIVERGED;
        if (j.verdict != VERDICT_OK || !baseline) continue;
        any_skipped |= mostly_skipped(run) || mostly_skipped(baseline);
        moments_add(&gaps, j.gap);
        moments_add(&losses, summary_final_loss(baseline));
    }
    const double reach =
        gaps.count > 1 ? student_t(gaps.count - 1) * deviation(&gaps) / sqrt(gaps.count) : NAN;
    SeedStatistics all = {.seeds = gaps.count,
                          .mean_gap = gaps.count ? gaps.mean : NAN,
                          .low = gaps.mean - reach,
                          .high = gaps.mean + reach,
                          .spread = deviation(&losses)};
    Verdict shared = verdict_of_gaps(&all);
    if (shared == VERDICT_OK && (any_skipped || any_diverged)) shared = VERDICT_UNCLEAR;
    all.verdict = any_diverged ? VERDICT_DIVERGED : shared;
    for (int seed = 0; seed < count; seed++) {
        Judgement *j = &judgements[seed * stride];
        j->all = all;
        if (j->verdict == VERDICT_OK) j->verdict = shared;
    }
}

const char *verdict_name(Verdict verdict) {
    static const char *const NAMES[] = {"ok", "worse", "diverged", "unclear"};
    return NAMES[verdict];
}
