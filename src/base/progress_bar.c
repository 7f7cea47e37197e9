#include "src/base/progress_bar.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define CLEAR_LINE "\r\033[K"

ProgressBar progress_bar_begin(const char *label, int64_t steps, int64_t steps_after) {
    const char *term = getenv("TERM");
    ProgressBar p = {.steps = steps,
                     .steps_after = steps_after,
                     .terminal = isatty(STDERR_FILENO) && !(term && strcmp(term, "dumb") == 0)};
    snprintf(p.label, sizeof p.label, "%s", label);
    p.started = p.last_shown = seconds_now();
    return p;
}

// A line that wrapped could not be redrawn, so it is cut to the terminal's width.
static void draw_bar(const ProgressBar *p, const StepReport *report, double now) {
    static const char FULL[] = "================", EMPTY[] = "                ";
    const int width = sizeof FULL - 1, filled = (int)((double)report->step / (double)p->steps * width);
    const double steps_left = (double)(p->steps - report->step) + (double)p->steps_after;
    const double left = ceil((now - p->started) / (double)p->steps_shown * steps_left);
    char line[256];
    snprintf(line, sizeof line, "%s [%.*s%.*s] %" PRId64 "/%" PRId64 " loss %.3f, %.0f:%02.0f left", p->label,
             filled, FULL, width - filled, EMPTY, report->step, p->steps, report->loss, floor(left / 60),
             fmod(left, 60));
    struct winsize size;
    const int columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
    fprintf(stderr, CLEAR_LINE "%.*s", columns - 1, line);
}

static void print_line(const ProgressBar *p, const StepReport *report) {
    const StepRecord *r = &report->record;
    char more[128] = "";
    int used = report->evaluated ? snprintf(more, sizeof more, "  val %.4f", report->val_loss) : 0;
    if (r->skipped)
        snprintf(more + used, sizeof more - (size_t)used,
                 "  skipped: %" PRIu64 " inf, %" PRIu64 " NaN, scale %.10g", r->gradients.infinities,
                 r->gradients.nans, r->loss_scale);
    fprintf(stderr, "%s%s step %" PRId64 "/%" PRId64 "  loss %.4f  zeros %.1f%%%s\n",
            p->terminal ? CLEAR_LINE : "", p->label, report->step, p->steps, report->loss,
            100 * report->zero_grad_fraction, more);
}

void progress_show(ProgressBar *p, const StepReport *report) {
    const double now = seconds_now();
    const bool notable = report->record.skipped || report->evaluated || report->step == p->steps;
    const bool due = now - p->last_shown >= (p->terminal ? 0.1 : 5) || p->steps_shown == 0;
    p->steps_shown++;
    if (notable || (due && !p->terminal)) print_line(p, report);
    if (p->terminal && (notable || due)) draw_bar(p, report, now);
    if (notable || due) p->last_shown = now;
}

void progress_bar_count(ProgressBar *p, const char *item, int64_t reached) {
    const double now = seconds_now();
    if (reached > 1 && now - p->last_shown < (p->terminal ? 0.1 : 5)) return;
    p->last_shown = now;
    fprintf(stderr, p->terminal ? CLEAR_LINE "%s %s %" PRId64 "/%" PRId64 : "%s %s %" PRId64 "/%" PRId64 "\n",
            p->label, item, reached, p->steps);
}

void progress_bar_note(const ProgressBar *p, const char *message) {
    fprintf(stderr, "%s%s %s\n", p->terminal ? CLEAR_LINE : "", p->label, message);
}

void progress_bar_end(const ProgressBar *p) {
    if (p->terminal) fputs(CLEAR_LINE, stderr);
}
