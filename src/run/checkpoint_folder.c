#include "src/run/checkpoint_folder.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "src/train/checkpoint.h"

#define STEM "step-"

static Name name_of(int64_t step, const char *suffix) {
    Name name;
    snprintf(name.text, sizeof name.text, STEM "%08" PRId64 ".safetensors%s", step, suffix);
    return name;
}

static Path path_of(const char *run, int64_t step, const char *suffix) {
    return path_join(path_join(run, CHECKPOINT_FOLDER).text, name_of(step, suffix).text);
}

Path checkpoint_path(const char *run, int64_t step) { return path_of(run, step, ""); }

static void append(CheckpointList *list, int64_t step) {
    list->steps = array_with_room(list->steps, list->count, sizeof step);
    list->steps[list->count++] = step;
}

static int ascending(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

// Only exact names count, so a copy that was set aside is left alone.
static CheckpointList list_with_suffix(const char *run, const char *suffix) {
    CheckpointList list = {0};
    DIR *listing = opendir(path_join(run, CHECKPOINT_FOLDER).text);
    if (!listing) return list;
    for (const struct dirent *entry = readdir(listing); entry; entry = readdir(listing)) {
        if (strncmp(entry->d_name, STEM, strlen(STEM)) != 0) continue;
        const int64_t step = strtoll(entry->d_name + strlen(STEM), NULL, 10);
        if (step >= 0 && strcmp(entry->d_name, name_of(step, suffix).text) == 0) append(&list, step);
    }
    closedir(listing);
    if (list.steps) qsort(list.steps, (size_t)list.count, sizeof *list.steps, ascending);
    return list;
}

CheckpointList checkpoints_list(const char *run) { return list_with_suffix(run, ""); }

bool checkpoints_exist(const char *run) {
    const CheckpointList list = checkpoints_list(run);
    free(list.steps);
    return list.count > 0;
}

bool checkpoint_is_whole(const char *run, int64_t step) {
    Error damage;
    if (checkpoint_verify(checkpoint_path(run, step).text, &damage)) return true;
    fprintf(stderr, "warning %s\n", error_line(&damage));
    return false;
}

int64_t checkpoints_latest_whole(const CheckpointList *list, const char *run) {
    for (int64_t i = list->count - 1; i >= 0; i--)
        if (checkpoint_is_whole(run, list->steps[i])) return list->steps[i];
    return NO_CHECKPOINT;
}

bool checkpoints_make_folder(const char *run, Error *error) {
    const Path folder = path_join(run, CHECKPOINT_FOLDER);
    if (!folders_are_ours(error)) return false;
    if (mkdir(folder.text, 0777) != 0 && errno != EEXIST) return write_failed(folder.text, error);
    return true;
}

static bool remove_with_suffix(const char *run, const char *suffix, Error *error) {
    const CheckpointList list = list_with_suffix(run, suffix);
    bool removed = true;
    for (int64_t i = 0; removed && i < list.count; i++)
        removed = file_remove(path_of(run, list.steps[i], suffix).text, error);
    free(list.steps);
    return removed;
}

// Earlier releases have the shorter suffix.
bool checkpoints_remove_torn(const char *run, Error *error) {
    return remove_with_suffix(run, TEMPORARY_SUFFIX, error) && remove_with_suffix(run, ".tmp", error);
}

bool checkpoints_drop_after(const char *run, int64_t step, Error *error) {
    const CheckpointList list = checkpoints_list(run);
    bool dropped = true;
    for (int64_t i = list.count - 1; dropped && i >= 0 && list.steps[i] > step; i--) {
        const Path path = checkpoint_path(run, list.steps[i]);
        Error damage;
        dropped = checkpoint_verify(path.text, &damage)
                      ? file_remove(path.text, error)
                      : file_move(path.text, path_of(run, list.steps[i], ".damaged").text, error);
    }
    free(list.steps);
    return dropped;
}

bool checkpoints_prune(CheckpointList *list, const char *run, int64_t saved, Retention keep, Error *error) {
    while (list->count > 0 && list->steps[list->count - 1] >= saved)
        list->count--; // A rewind has dropped these.
    append(list, saved);
    const bool off_schedule = keep.schedule && saved % keep.schedule != 0;
    if (list->count <= keep.count || off_schedule) return true;
    int64_t oldest_kept = list->count;
    for (int64_t counted = 0; counted < keep.count && oldest_kept > 0;) {
        oldest_kept--;
        counted += !keep.schedule || list->steps[oldest_kept] % keep.schedule == 0;
    }
    for (int64_t i = 0; i < oldest_kept; i++)
        if (!file_remove(checkpoint_path(run, list->steps[i]).text, error)) return false;
    list->count -= oldest_kept;
    memmove(list->steps, list->steps + oldest_kept, (size_t)list->count * sizeof *list->steps);
    return true;
}
