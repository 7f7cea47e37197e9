#include "src/report/progress_display.h"

#include <inttypes.h>

#include "src/base/clock.h"

static void draw_bar(const ProgressDisplay *d, const StepReport *report) {
    const double steps_left = (double)(d->bar.total - report->step) + (double)d->steps_after;
    const double seconds_left = ceil((seconds_now() - d->bar.started) / (double)d->steps_shown * steps_left);
    char detail[128];
    snprintf(detail, sizeof detail, "loss %.3f, %.0f:%02.0f left", report->loss, floor(seconds_left / 60),
             fmod(seconds_left, 60));
    progress_bar_draw(&d->bar, report->step, detail);
}

static void print_line(const ProgressDisplay *d, const StepReport *report) {
    const StepRecord *r = &report->record;
    char validation[64] = "", skip[96] = "", line[512];
    if (report->evaluated) snprintf(validation, sizeof validation, "  val %.4f", report->val_loss);
    if (r->skipped)
        snprintf(skip, sizeof skip, "  skipped: %" PRIu64 " inf, %" PRIu64 " NaN, scale %.10g",
                 r->gradients.infinities, r->gradients.nans, r->loss_scale);
    snprintf(line, sizeof line, "step %" PRId64 "/%" PRId64 "  loss %.4f  zeros %.1f%%%s%s", report->step,
             d->bar.total, report->loss, 100 * report->zero_grad_fraction, validation, skip);
    progress_bar_note(&d->bar, line);
}

void progress_display_step(ProgressDisplay *d, const StepReport *report) {
    const bool notable = report->record.skipped || report->evaluated || report->step == d->bar.total;
    const bool due = progress_bar_is_due(&d->bar) || d->steps_shown == 0;
    d->steps_shown++;
    if (report->evaluated_before) {
        char line[64];
        snprintf(line, sizeof line, "before training  val %.4f", report->initial_val_loss);
        progress_bar_note(&d->bar, line);
    }
    if (notable || (due && !d->bar.terminal)) print_line(d, report);
    if (notable || due) draw_bar(d, report);
}
