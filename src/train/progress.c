#include "src/train/progress.h"

#include <math.h>

// The margin keeps the noise of a loss near zero from counting as a spike.
#define SPIKE_MARGIN 0.25
#define NEW_LOSS_WEIGHT 0.1
enum { NON_FINITE_TRIES = 3 };

TrainingProgress progress_begin(void) { return (TrainingProgress){.usual_loss = NAN}; }

bool loss_is_spike(const SpikeOptions *spikes, double loss, double usual_loss) {
    return loss > spikes->factor * usual_loss + SPIKE_MARGIN;
}

void progress_advance(TrainingProgress *p, const SpikeOptions *spikes, double loss, bool skipped) {
    p->step++;
    p->updates += !skipped;
    p->skips_in_a_row = skipped ? p->skips_in_a_row + 1 : 0;
    const bool spike = spikes->rewind && loss_is_spike(spikes, loss, p->usual_loss);
    p->bad_losses = spike || !isfinite(loss) ? p->bad_losses + 1 : 0;
    if (p->bad_losses == 0)
        p->usual_loss =
            isnan(p->usual_loss) ? loss : p->usual_loss + NEW_LOSS_WEIGHT * (loss - p->usual_loss);
}

bool progress_needs_rewind(const TrainingProgress *p, double loss) {
    return p->bad_losses >= (isfinite(loss) ? 1 : NON_FINITE_TRIES);
}

int64_t progress_last_good_step(const TrainingProgress *p) { return p->step - p->bad_losses - 1; }
