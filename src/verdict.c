#include "src/verdict.h"

static bool cut_short(const RunSummary *run) {
    return run->status != STATUS_DONE && run->status != STATUS_SAFEGUARD;
}

// Ending above the first loss counts only well above it: from trained weights, one batch's luck can do that
// much.
static bool diverged(const RunSummary *run) {
    return run->status == STATUS_SAFEGUARD ||
           !(summary_final_loss(run) <= 1.1 * run->first_loss + VERDICT_MARGIN);
}

static bool mostly_skipped(const RunSummary *run) { return 2 * run->skipped_steps > run->steps; }

Judgement judge(const RunSummary *run, const RunSummary *baseline) {
    if (cut_short(run)) return (Judgement){NAN, VERDICT_UNCLEAR};
    const bool comparable = baseline && !cut_short(baseline);
    const double gap = comparable ? summary_final_loss(run) - summary_final_loss(baseline) : NAN;
    if (diverged(run)) return (Judgement){gap, VERDICT_DIVERGED};
    if (!comparable || diverged(baseline)) return (Judgement){gap, VERDICT_UNCLEAR};
    if (gap > VERDICT_MARGIN) return (Judgement){gap, VERDICT_WORSE};
    return (Judgement){gap, mostly_skipped(run) || mostly_skipped(baseline) ? VERDICT_UNCLEAR : VERDICT_OK};
}

const char *verdict_name(Verdict verdict) {
    static const char *const NAMES[] = {"ok", "worse", "diverged", "unclear"};
    return NAMES[verdict];
}
