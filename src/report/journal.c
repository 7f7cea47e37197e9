#include "src/report/journal.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "src/base/file_names.h"
#include "src/ranks/ranks.h"

static Path file_of(const Journal *j, const char *name) { return path_join(j->summary->dir.text, name); }

typedef void (*LineReader)(RunSummary *, const cJSON *line);

static void read_step(RunSummary *summary, const cJSON *line) {
    const StepReport report = step_report_from_json(line);
    if (report.step > 0) summary_add(summary, &report);
}

static void read_event(RunSummary *summary, const cJSON *line) {
    Alarm alarm;
    if (alarm_from_json(&alarm, line)) alarms_add(&summary->alarms, &alarm);
}

// Reads up to the first line that is torn, or is of a step after `last`, and returns the bytes before it.
static off_t read_lines(FILE *stream, int64_t last, LineReader read, RunSummary *summary) {
    char *line = NULL;
    size_t room = 0;
    off_t kept = 0;
    rewind(stream);
    for (ssize_t length; (length = getline(&line, &room, stream)) > 0 && line[length - 1] == '\n';
         kept += length) {
        cJSON *json = cJSON_Parse(line);
        const bool wanted = json_count(json_member(json, "step")) <= last;
        if (wanted && read) read(summary, json);
        cJSON_Delete(json);
        if (!wanted) break;
    }
    free(line);
    return kept;
}

static bool move_tail(const Journal *j, off_t from, Error *error) {
    const Path path = file_of(j, UNDONE_FILE);
    FILE *undone = fopen(path.text, "a");
    if (!undone) return write_failed(path.text, error);
    bool written = fseeko(j->log, from, SEEK_SET) == 0;
    char piece[4096];
    for (size_t size; written && (size = fread(piece, 1, sizeof piece, j->log)) > 0;)
        written = fwrite(piece, size, 1, undone) == 1;
    if (fclose(undone) != 0 || !written) return write_failed(path.text, error);
    return true;
}

static bool cut(FILE *stream, off_t length) {
    return fseeko(stream, length, SEEK_SET) == 0 && ftruncate(fileno(stream), length) == 0;
}

static bool open_trace(Journal *j, int64_t step, Error *error) {
    const Path path = file_of(j, TRACE_FILE);
    j->trace = fopen(path.text, "a+");
    if (!j->trace || !cut(j->trace, read_lines(j->trace, step, NULL, NULL)))
        return write_failed(path.text, error);
    return true;
}

bool journal_open(Journal *j, int64_t step, bool keep_undone, Error *error) {
    if (!ranks_leads()) return true;
    journal_close(j);
    const Path log = file_of(j, LOG_FILE), events = file_of(j, EVENTS_FILE);
    j->log = fopen(log.text, "a+");
    if (!j->log) return write_failed(log.text, error);
    summary_clear(j->summary);
    const off_t kept = step > 0 ? read_lines(j->log, step, read_step, j->summary) : 0;
    if (keep_undone && !move_tail(j, kept, error)) return false;
    if (!cut(j->log, kept)) return write_failed(log.text, error);
    if (path_exists(file_of(j, TRACE_FILE).text) && !open_trace(j, step, error)) return false;
    j->events = fopen(events.text, "a+");
    if (!j->events || !cut(j->events, read_lines(j->events, INT64_MAX, read_event, j->summary)))
        return write_failed(events.text, error);
    return true;
}

// Every line has been flushed and checked.
void journal_close(Journal *j) {
    if (j->log) fclose(j->log);
    if (j->events) fclose(j->events);
    if (j->trace) fclose(j->trace);
    j->log = j->events = j->trace = NULL;
}

// Takes the line over.
static bool write_line(const Journal *j, FILE *stream, const char *name, cJSON *line, Error *error) {
    if (!json_write_line(stream, line)) return write_failed(file_of(j, name).text, error);
    return true;
}

bool journal_step(Journal *j, const StepReport *report, Error *error) {
    if (!ranks_leads()) return true;
    summary_add(j->summary, report);
    return write_line(j, j->log, LOG_FILE, step_report_to_json(report), error);
}

bool journal_event(Journal *j, Error *error, int64_t step, const char *kind, const char *format, ...) {
    if (!ranks_leads()) return true;
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    cJSON *event = cJSON_CreateObject();
    cJSON_AddNumberToObject(event, "step", (double)step);
    cJSON_AddStringToObject(event, "level", "info");
    cJSON_AddStringToObject(event, "kind", kind);
    cJSON_AddStringToObject(event, "message", message);
    return write_line(j, j->events, EVENTS_FILE, event, error);
}

bool journal_alarm(Journal *j, const Alarm *alarm, Error *error) {
    if (!ranks_leads()) return true;
    alarms_add(&j->summary->alarms, alarm);
    return write_line(j, j->events, EVENTS_FILE, alarm_to_json(alarm), error);
}

bool journal_trace(Journal *j, cJSON *lines, Error *error) {
    if (!ranks_leads()) return true;
    if (!j->trace && !open_trace(j, 0, error)) return false;
    while (lines->child)
        if (!write_line(j, j->trace, TRACE_FILE, cJSON_DetachItemFromArray(lines, 0), error)) return false;
    return true;
}

bool journal_sync(const char *folder, Error *error) {
    const Path path = path_join(folder, LOG_FILE);
    const int log = open(path.text, O_WRONLY);
    const bool synced = log >= 0 && fsync(log) == 0;
    if (!synced) write_failed(path.text, error);
    if (log >= 0) close(log);
    return synced;
}

static void read_file(RunSummary *summary, const char *name, LineReader read) {
    FILE *stream = fopen(path_join(summary->dir.text, name).text, "r");
    if (!stream) return;
    read_lines(stream, INT64_MAX, read, summary);
    fclose(stream);
}

void journal_read_summary(RunSummary *summary) {
    read_file(summary, LOG_FILE, read_step);
    read_file(summary, EVENTS_FILE, read_event);
}
