// A layout says how many ranks of each kind a simulated cluster has. model/cluster.h makes its roundings.
#pragma once

#include "src/train/trainer.h"

// Refuses a layout that does not divide the batch or the model, or that mpirun's ranks cannot simulate.
bool layout_check(const TrainOptions *, const ModelConfig *, Error *);
// Returns whether this process sums simulated ranks' gradients. `Exchange` then has no rounding left to do.
bool layout_reduces_gradients(const TrainOptions *);
// Says on stderr what is simulated, if anything is.
void layout_announce(const TrainOptions *);
