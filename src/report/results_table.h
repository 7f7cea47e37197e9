// The table that a command ends with, on stdout.
#pragma once

#include "src/report/verdict.h"

// Without judgements it leaves out the gap and the verdict.
void results_table_print(const RunSummary *runs, const Judgement *judgements, int count);
