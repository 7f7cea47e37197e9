// Finds the name that a mistyped flag or key was probably meant to be.
#pragma once

// Returns how far the typed name is from a key, or INFINITY if it is not near enough to be suggested.
// Letter case makes no difference, and neither does - against _.
double name_distance(const char *typed, const char *key);
