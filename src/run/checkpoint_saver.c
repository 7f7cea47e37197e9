#include "src/run/checkpoint_saver.h"

#include <stdlib.h>

#include "kernels/host/machine.h"
#include "src/ranks/ranks.h"
#include "src/report/journal.h"

// Linux says how much it could give without swapping, which counts in what other programs have taken.
static int64_t available_bytes(void) {
    static const char KEY[] = "MemAvailable:";
    const MachineMemory machine = machine_memory(1);
    int64_t bytes = machine.limit - machine.held;
    FILE *file = fopen("/proc/meminfo", "r");
    for (char line[128]; file && fgets(line, sizeof line, file);)
        if (strncmp(line, KEY, strlen(KEY)) == 0)
            bytes = min_i64(bytes, 1024 * strtoll(line + strlen(KEY), NULL, 10));
    if (file) fclose(file);
    return bytes;
}

// The CPU gains nothing, since the thread would take its cores, and its memory is the host's.
static bool make_room_for_snapshot(Saver *s, const Trainer *t) {
    if (!t->backend->asynchronous) return false;
    const int64_t bytes = checkpoint_snapshot_bytes(&s->checkpoint);
    if (ranks_leads() && !s->snapshot && bytes <= available_bytes() / 2) s->snapshot = malloc((size_t)bytes);
    return ranks_any(s->snapshot != NULL);
}

// A snapshot is written by the first rank alone, whose thread must not call MPI.
static bool agree(const Saver *s, bool ok, Error *error) {
    return s->from_snapshot ? ok : ranks_agree(ok, error);
}

// The log is on the disk before the checkpoint that follows from it, and that before an older one goes.
static void *write_files(void *saver) {
    Saver *s = saver;
    const char *folder = s->folder.text;
    Error *e = &s->failure;
    const bool ready = ranks_leads() ? journal_sync(folder, e) && checkpoints_make_folder(folder, e) : true;
    if (agree(s, ready, e) &&
        agree(s, checkpoint_write(&s->checkpoint, checkpoint_path(folder, s->step).text, e), e))
        agree(s, ranks_leads() ? checkpoints_prune(&s->list, folder, s->step, s->keep, e) : true, e);
    s->ended = true;
    return NULL;
}

// Ends the save in progress, if there is one, and reports its failure once.
static bool finish(Saver *s, Error *error) {
    if (s->pending) pthread_join(s->thread, NULL);
    s->pending = false;
    s->ended = false;
    checkpoint_free(&s->checkpoint);
    if (s->failure.status == STATUS_DONE) return true;
    *error = s->failure;
    s->failure.status = STATUS_DONE;
    return false;
}

void saver_open(Saver *s, const char *folder) {
    *s = (Saver){.folder = path_with_suffix(folder, "")};
    if (ranks_leads()) s->list = checkpoints_list(folder);
}

bool saver_save(Saver *s, const Trainer *t, RunNotes notes, Retention keep, SaveMode mode, Error *error) {
    if (!saver_wait(s, error) || !checkpoint_gather(&s->checkpoint, t, notes, error)) return false;
    s->step = t->progress.step;
    s->keep = keep;
    s->from_snapshot = mode == SAVE_BEHIND_TRAINING && make_room_for_snapshot(s, t);
    if (!s->from_snapshot) {
        write_files(s);
        return finish(s, error);
    }
    if (!checkpoint_take_snapshot(&s->checkpoint, s->snapshot, error)) return false;
    if (!ranks_leads()) return true;
    s->pending = pthread_create(&s->thread, NULL, write_files, s) == 0;
    if (!s->pending) write_files(s);
    return true;
}

bool saver_check(Saver *s, Error *error) { return s->ended ? finish(s, error) : true; }

bool saver_wait(Saver *s, Error *error) { return ranks_agree(finish(s, error), error); }

bool saver_close(Saver *s, Error *error) {
    const bool saved = saver_wait(s, error);
    free(s->snapshot);
    free(s->list.steps);
    *s = (Saver){0};
    return saved;
}
