// A run's log.jsonl, events.jsonl and tensors.jsonl. On all ranks but the first, these functions do nothing.
#pragma once

#include "src/report/summary.h"

#define LOG_FILE "log.jsonl"
#define EVENTS_FILE "events.jsonl"
#define TRACE_FILE "tensors.jsonl"
#define UNDONE_FILE "undone.jsonl"
#define UNDONE_WEIGHTS_FILE "undone.safetensors"

typedef struct {
    FILE *log, *events, *trace; // the last is opened when it is first needed
    RunSummary *summary;        // of the log; its `dir` is the run's folder
} Journal;

// Goes on after `step`. Any later lines of the log are dropped, or with `keep_undone` moved to their own
// file. It may be called again on an open journal. Close the journal even if this fails.
bool journal_open(Journal *, int64_t step, bool keep_undone, Error *);
void journal_close(Journal *);

bool journal_step(Journal *, const StepReport *, Error *);
__attribute__((format(printf, 5, 6))) bool journal_event(Journal *, Error *, int64_t step, const char *kind,
                                                         const char *format, ...);
bool journal_alarm(Journal *, const Alarm *, Error *);
// Takes the line over.
bool journal_trace(Journal *, cJSON *line, Error *);
// Puts the lines that the folder's log has so far on the disk. Any thread may call it.
bool journal_sync(const char *folder, Error *);

// Fills the summary in from the log and the events, and changes nothing.
void journal_read_summary(RunSummary *);
