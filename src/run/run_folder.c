#include "src/run/run_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "src/ranks/ranks.h"
#include "src/run/checkpoint_folder.h"

#define LOCK_FILE ".lock"

static const char *const RESULTS[] = {RUN_FILE,     RECIPE_FILE,         LOG_FILE,     EVENTS_FILE,
                                      UNDONE_FILE,  UNDONE_WEIGHTS_FILE, WEIGHTS_FILE, COMPARE_FILE,
                                      SUMMARY_FILE, TRACE_FILE};
enum { RESULT_COUNT = sizeof RESULTS / sizeof *RESULTS };

static bool make_new_folder(Path *folder, const char *label, Error *error) {
    if (!make_folders("out", error)) return false;
    char stamp[32];
    const time_t now = time(NULL);
    strftime(stamp, sizeof stamp, "%Y%m%d-%H%M%S", localtime(&now));
    const int length = snprintf(folder->text, PATH_SIZE, "out/%s-%s", label, stamp);
    for (int attempt = 2; mkdir(folder->text, 0777) != 0; attempt++) {
        if (errno != EEXIST) return cannot_create(folder->text, error);
        snprintf(folder->text + length, PATH_SIZE - (size_t)length, "-%d", attempt);
    }
    return true;
}

bool folder_lock(FolderLock *lock, const char *folder, Error *error) {
    const Path path = path_join(folder, LOCK_FILE);
    lock->descriptor = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock->descriptor < 0) return write_failed(path.text, error);
    // Some cluster file systems have no locks, which is no reason to refuse them.
    if (flock(lock->descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return true;
    return BAD_INPUT(error, "%s is in use by another run", folder);
}

void folder_unlock(FolderLock *lock) {
    if (lock->descriptor >= 0) close(lock->descriptor);
    *lock = FOLDER_UNLOCKED;
}

// The weights that this command starts from stay until new ones replace them.
static bool remove_results(const char *folder, const char *weights, Error *error) {
    const Path init = path_absolute(weights),
               checkpoints = path_absolute(path_join(folder, CHECKPOINT_FOLDER).text);
    if (path_is_folder(checkpoints.text)) { // They go first, so that no old checkpoint outlives its run.json.
        if (strncmp(init.text, path_join(checkpoints.text, "").text, strlen(checkpoints.text) + 1) == 0)
            return BAD_INPUT(
                error, "--overwrite would delete the checkpoint that --init names; choose another --out");
        if (!checkpoints_prepare(folder, error) || !checkpoints_prune(folder, 0, error)) return false;
        rmdir(checkpoints.text); // This only removes an empty folder.
    }
    for (int i = 0; i < RESULT_COUNT; i++) {
        const Path file = path_join(folder, RESULTS[i]);
        if (strcmp(path_absolute(file.text).text, init.text) == 0) continue;
        if (unlink(file.text) != 0 && errno != ENOENT) return write_failed(file.text, error);
    }
    return true;
}

Path compared_run_name(const char *recipe, double loss_shrink, int64_t seed) {
    Path name;
    snprintf(name.text, PATH_SIZE, "%s_shrink%.15g_seed%" PRId64, recipe, loss_shrink, seed);
    return name;
}

// Whether the folder still has the name that a comparison gave it. A copy that was set aside has not.
static bool is_compared_run(const char *folder, const char *name) {
    cJSON *run;
    Error unreadable;
    if (!json_read_object(&run, path_join(folder, RUN_FILE).text, &unreadable)) return false;
    const char *recipe = cJSON_GetStringValue(json_member(json_member(run, "about"), "recipe"));
    const double shrink = cJSON_GetNumberValue(json_member(run, "loss_shrink"));
    const bool named_so =
        recipe &&
        strcmp(name, compared_run_name(recipe, shrink, json_count(json_member(run, "seed"))).text) == 0;
    cJSON_Delete(run);
    return named_so;
}

// Left behind, an old comparison's runs would be plotted with the new ones.
static bool remove_compared_runs(const char *folder, const char *weights, Error *error) {
    DIR *listing = opendir(folder);
    if (!listing) return write_failed(folder, error);
    bool removed = true;
    for (const struct dirent *entry; removed && (entry = readdir(listing));) {
        const Path run = path_join(folder, entry->d_name);
        if (!is_compared_run(run.text, entry->d_name)) continue;
        FolderLock lock;
        removed = folder_lock(&lock, run.text, error) && remove_results(run.text, weights, error);
        if (removed) unlink(path_join(run.text, LOCK_FILE).text);
        folder_unlock(&lock);
        rmdir(run.text); // This only removes an empty folder.
    }
    closedir(listing);
    return removed;
}

static bool clear_folder(const char *folder, bool overwrite, const char *weights, Error *error) {
    const char *found = checkpoint_latest(folder, INT64_MAX) != NO_CHECKPOINT ? CHECKPOINT_FOLDER : NULL;
    for (int i = RESULT_COUNT - 1; i >= 0; i--)
        if (path_exists(path_join(folder, RESULTS[i]).text)) found = RESULTS[i];
    if (!found) return true;
    if (!overwrite)
        return BAD_INPUT(error,
                         "%s already holds a run (%s); choose another --out, or pass --overwrite or --resume",
                         folder, found);
    if (path_exists(path_join(folder, COMPARE_FILE).text) && !remove_compared_runs(folder, weights, error))
        return false;
    return remove_results(folder, weights, error);
}

static bool claim_here(Path *folder, FolderLock *lock, FolderRequest r, Error *error) {
    snprintf(folder->text, PATH_SIZE, "%s", r.path);
    const bool made = *r.path ? make_folders(r.path, error) : make_new_folder(folder, r.label, error);
    if (!made || !folder_lock(lock, folder->text, error) ||
        !clear_folder(folder->text, r.overwrite, r.weights, error))
        return false;
    *folder = path_absolute(folder->text);
    return true;
}

bool folder_claim(Path *folder, FolderLock *lock, FolderRequest request, Error *error) {
    const bool claimed = ON_FIRST_RANK(claim_here(folder, lock, request, error), error);
    ranks_share(folder, sizeof *folder, 0);
    return claimed;
}
