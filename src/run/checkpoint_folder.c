#include "src/run/checkpoint_folder.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "src/train/checkpoint.h"

#define STEM "step-"

static Path name_of(int64_t step, const char *suffix) {
    Path name;
    snprintf(name.text, PATH_SIZE, STEM "%08" PRId64 ".safetensors%s", step, suffix);
    return name;
}

static Path path_of(const char *run, int64_t step, const char *suffix) {
    return path_join(path_join(run, CHECKPOINT_FOLDER).text, name_of(step, suffix).text);
}

Path checkpoint_path(const char *run, int64_t step) { return path_of(run, step, ""); }

// Only exact names count, so a copy that was set aside is left alone.
static int64_t latest_with_suffix(const char *run, int64_t limit, const char *suffix) {
    DIR *listing = opendir(path_join(run, CHECKPOINT_FOLDER).text);
    int64_t latest = NO_CHECKPOINT;
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (strncmp(entry->d_name, STEM, strlen(STEM)) != 0) continue;
        const int64_t step = strtoll(entry->d_name + strlen(STEM), NULL, 10);
        if (step > latest && step <= limit && strcmp(entry->d_name, name_of(step, suffix).text) == 0)
            latest = step;
    }
    if (listing) closedir(listing);
    return latest;
}

int64_t checkpoint_latest(const char *run, int64_t step) { return latest_with_suffix(run, step, ""); }

int64_t checkpoint_latest_whole(const char *run, int64_t step, int *damaged) {
    Error damage;
    for (step = checkpoint_latest(run, step); step != NO_CHECKPOINT;
         step = checkpoint_latest(run, step - 1)) {
        if (checkpoint_verify(checkpoint_path(run, step).text, &damage)) break;
        fprintf(stderr, "warning %s\n", error_line(&damage));
        ++*damaged;
    }
    return step;
}

static bool remove_file(Path path, Error *error) {
    if (unlink(path.text) != 0) return write_failed(path.text, error);
    return true;
}

bool checkpoints_prepare(const char *run, Error *error) {
    const Path folder = path_join(run, CHECKPOINT_FOLDER);
    if (mkdir(folder.text, 0777) != 0 && errno != EEXIST) return write_failed(folder.text, error);
    for (int64_t step; (step = latest_with_suffix(run, INT64_MAX, TEMPORARY_SUFFIX)) != NO_CHECKPOINT;)
        if (!remove_file(path_of(run, step, TEMPORARY_SUFFIX), error)) return false;
    return true;
}

bool checkpoints_prune(const char *run, int64_t count, Error *error) {
    int64_t step = checkpoint_latest(run, INT64_MAX);
    for (int64_t newer = 0; step != NO_CHECKPOINT; newer++) {
        if (newer >= count && !remove_file(checkpoint_path(run, step), error)) return false;
        step = checkpoint_latest(run, step - 1);
    }
    return true;
}

bool checkpoints_drop_after(const char *run, int64_t kept, Error *error) {
    for (int64_t step; (step = checkpoint_latest(run, INT64_MAX)) > kept;) {
        const Path path = checkpoint_path(run, step);
        Error damage;
        const int result = checkpoint_verify(path.text, &damage)
                               ? unlink(path.text)
                               : rename(path.text, path_of(run, step, ".damaged").text);
        if (result != 0) return write_failed(path.text, error);
    }
    return true;
}
