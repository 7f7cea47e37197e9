// The angles of the rotary positions (Su et al., arXiv 2104.09864).
#pragma once

#include "src/architecture/config.h"

// Fills angles[positions, head size / 2]. The arithmetic is fp32, as in transformers.
void rope_angles(float *angles, const ModelConfig *, int64_t positions);
