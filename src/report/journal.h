// The journal is a run's log.jsonl, events.jsonl and tensors.jsonl. Only the first rank writes it.
#pragma once

#include "src/report/summary.h"

typedef struct {
    FILE *log, *events, *trace; // The trace is opened when it is first needed.
    RunSummary *summary;        // This sums up the log. Its `dir` is the run's folder.
} Journal;

// Goes on after `step`, and drops any later lines of the log. It may be called again on an open journal.
// Close the journal even if this fails.
bool journal_open(Journal *, int64_t step, Error *);
void journal_close(Journal *);

bool journal_step(Journal *, const StepReport *, Error *);
__attribute__((format(printf, 5, 6))) bool journal_event(Journal *, Error *, int64_t step, const char *kind,
                                                         const char *format, ...);
bool journal_alarm(Journal *, const Alarm *, Error *);
// Writes the elements of an array, and takes them out of it.
bool journal_trace(Journal *, cJSON *lines, Error *);
// Copies the log's lines after `step` to undone.jsonl.
bool journal_keep_undone(const char *folder, int64_t step, Error *);
// Syncs the folder's journal to the disk. Any thread may call it.
bool journal_sync(const char *folder, Error *);

// Fills the summary in from the log and the events, and changes nothing.
void journal_read_summary(RunSummary *);
// Whether the log had a line for each of the run's `steps`. It warns if not.
bool journal_is_whole(const RunSummary *, int64_t steps);
