#include "src/base/progress_bar.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "src/base/clock.h"

#define CLEAR_LINE "\r\033[K"

ProgressBar progress_bar_begin(const char *label, int64_t total) {
    const char *term = getenv("TERM");
    ProgressBar p = {.total = total,
                     .terminal = isatty(STDERR_FILENO) && !(term && strcmp(term, "dumb") == 0)};
    snprintf(p.label, sizeof p.label, "%s", label);
    p.started = p.last_shown = seconds_now();
    return p;
}

bool progress_bar_is_due(ProgressBar *p) {
    const double now = seconds_now();
    if (now - p->last_shown < (p->terminal ? 0.1 : 5)) return false;
    p->last_shown = now;
    return true;
}

void progress_bar_count(ProgressBar *p, const char *item, int64_t reached) {
    if (reached > 1 && !progress_bar_is_due(p)) return;
    fprintf(stderr, p->terminal ? CLEAR_LINE "%s %s %" PRId64 "/%" PRId64 : "%s %s %" PRId64 "/%" PRId64 "\n",
            p->label, item, reached, p->total);
}

// A line that wrapped could not be redrawn, so it is cut to the terminal's width.
void progress_bar_draw(const ProgressBar *p, int64_t reached, const char *detail) {
    static const char FULL[] = "================", EMPTY[] = "                ";
    if (!p->terminal) return;
    const int width = sizeof FULL - 1, filled = (int)((double)reached / (double)p->total * width);
    char line[320];
    snprintf(line, sizeof line, "%s [%.*s%.*s] %" PRId64 "/%" PRId64 " %.64s", p->label, filled, FULL,
             width - filled, EMPTY, reached, p->total, detail);
    struct winsize size;
    const int columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
    fprintf(stderr, CLEAR_LINE "%.*s", columns - 1, line);
}

void progress_bar_note(const ProgressBar *p, const char *message) {
    fprintf(stderr, "%s%s %s\n", p->terminal ? CLEAR_LINE : "", p->label, message);
}

void progress_bar_end(const ProgressBar *p) {
    if (p->terminal) fputs(CLEAR_LINE, stderr);
}
