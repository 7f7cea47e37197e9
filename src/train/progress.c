#include "src/train/progress.h"

#include <math.h>

// The margin keeps the noise of a loss near zero from counting as a spike.
#define SPIKE_MARGIN 0.25
#define NEW_LOSS_WEIGHT 0.1
enum { NON_FINITE_TRIES = 3 };

TrainingProgress progress_begin(void) { return (TrainingProgress){.usual_loss = NAN}; }

bool loss_is_spike(const Settings *s, double loss, double usual_loss) {
    return loss > s->spike_factor * usual_loss + SPIKE_MARGIN;
}

void progress_advance(TrainingProgress *c, const Settings *s, double loss, bool skipped) {
    c->step++;
    c->updates += !skipped;
    c->skips_in_a_row = skipped ? c->skips_in_a_row + 1 : 0;
    const bool spike = s->rewind_on_spike && loss_is_spike(s, loss, c->usual_loss);
    c->bad_losses = spike || !isfinite(loss) ? c->bad_losses + 1 : 0;
    if (c->bad_losses == 0)
        c->usual_loss =
            isnan(c->usual_loss) ? loss : c->usual_loss + NEW_LOSS_WEIGHT * (loss - c->usual_loss);
}

bool progress_needs_rewind(const TrainingProgress *c, double loss) {
    return c->bad_losses >= (isfinite(loss) ? 1 : NON_FINITE_TRIES);
}

int64_t progress_last_good_step(const TrainingProgress *c) { return c->step - c->bad_losses - 1; }
