// Prints the table that `train` and `compare` end with.
#pragma once

#include "src/report/verdict.h"

// Without judgements it leaves out the gap and the verdict.
void results_table_print(const RunSummary *runs, const Judgement *judgements, int count);
