#include "src/storage/model_folder.h"

#include <unistd.h>

#include "src/base/file_names.h"
#include "src/storage/source_files.h"

// The hidden folder's name says how far a replacement has come.
#define BEING_WRITTEN ".writing"
#define COMPLETE ".complete" // The old files are being removed.
#define MOVING ".moving"     // The new files are being moved.

// transformers loads nothing without config.json, so that is the first to go and the last to come.
enum { FILE_COUNT = SOURCE_FILE_COUNT + 1 };
static const char *file_name(int index) {
    return index < SOURCE_FILE_COUNT ? SOURCE_FILES[index] : WEIGHTS_FILE;
}

static bool is_being_replaced(const char *folder) {
    return path_exists(path_join(folder, COMPLETE).text) || path_exists(path_join(folder, MOVING).text);
}

static bool remove_files(const char *folder, Error *error) {
    for (int i = 0; i < FILE_COUNT; i++) {
        const Path file = path_join(folder, file_name(i));
        if (!file_remove(file.text, error) ||
            !file_remove(path_with_suffix(file.text, TEMPORARY_SUFFIX).text, error))
            return false;
    }
    return true;
}

// Each step can be repeated, so this works wherever the last attempt ended.
static bool finish_replacing(const char *folder, Error *error) {
    const Path complete = path_join(folder, COMPLETE), moving = path_join(folder, MOVING);
    if (path_exists(complete.text) &&
        (!remove_files(folder, error) || !file_move(complete.text, moving.text, error)))
        return false;
    for (int i = FILE_COUNT - 1; i >= 0; i--)
        if (!file_move(path_join(moving.text, file_name(i)).text, path_join(folder, file_name(i)).text,
                       error))
            return false;
    rmdir(moving.text);
    folder_sync(folder);
    return true;
}

bool model_folder_recover(const char *folder, Error *error) {
    if (!is_being_replaced(folder)) return true;
    FolderLock lock;
    const bool recovered = folder_lock(&lock, folder, error) && finish_replacing(folder, error);
    folder_unlock(&lock);
    return recovered;
}

bool model_folder_claim(ModelFolder *m, const char *folder, const Safetensors *source, bool overwrite,
                        Error *error) {
    *m = (ModelFolder){0};
    if (path_exists(path_join(folder, RUN_FILE).text) || path_exists(path_join(folder, COMPARE_FILE).text) ||
        strcmp(path_absolute(folder).text, path_absolute(path_parent(source->path.text).text).text) == 0)
        return BAD_INPUT(error, "%s holds a run, or the model itself; choose another --out", folder);
    if (!make_folders(folder, error) || !folder_lock(&m->lock, folder, error) ||
        !finish_replacing(folder, error))
        return false;
    for (int i = 0; !overwrite && i < FILE_COUNT; i++)
        if (path_exists(path_join(folder, file_name(i)).text))
            return BAD_INPUT(error,
                             "%s already holds a model (%s); choose another --out, or pass --overwrite",
                             folder, file_name(i));
    m->staged = path_join(folder, BEING_WRITTEN);
    return make_folders(m->staged.text, error) && remove_files(m->staged.text, error);
}

bool model_folder_commit(ModelFolder *m, Error *error) {
    const char *folder = m->lock.folder.text;
    if (!file_move(m->staged.text, path_join(folder, COMPLETE).text, error)) return false;
    folder_sync(folder);
    return finish_replacing(folder, error);
}

void model_folder_close(ModelFolder *m) {
    Error ignored;
    if (*m->staged.text && remove_files(m->staged.text, &ignored)) rmdir(m->staged.text);
    folder_unlock(&m->lock);
}
