// Reading and writing whole files, with errors that name the file.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "kernels/error.h"

enum { PATH_SIZE = 4096 };

typedef struct {
    char text[PATH_SIZE];
} Path;

// folder/name. One that does not fit comes out empty, which nothing can open.
Path path_join(const char *folder, const char *name);
// With links and dots resolved, or unchanged if it cannot be resolved, as a pipe's cannot.
Path path_absolute(const char *path);
// The folder that holds it.
Path path_parent(const char *path);
bool path_exists(const char *path);
bool path_is_folder(const char *path);
// 0 if there is no such file.
int64_t file_size(const char *path);
// As mkdir -p.
bool make_folders(const char *path, Error *);
// Sets the error from errno, and returns false.
bool cannot_create(const char *folder, Error *);

typedef struct {
    char *data; // with a NUL after the last byte; the caller frees it
    size_t size;
} Bytes;

// Also reads pipes. `limit_text` is the limit as a person would say it.
bool file_read(Bytes *, const char *path, size_t limit, const char *limit_text, Error *);

// Sets the error from errno, and returns false.
bool write_failed(const char *path, Error *);

#define TEMPORARY_SUFFIX ".tmp"

// A file that appears whole or not at all: it is written under another name, synced and renamed.
typedef struct {
    FILE *stream;
    Path path, temporary;
} AtomicFile;

bool atomic_file_open(AtomicFile *, const char *path, Error *);
bool atomic_file_commit(AtomicFile *, Error *);
void atomic_file_discard(AtomicFile *);

// Memory for bookkeeping, zeroed. A process that cannot get even that ends with status 1.
void *allocate(size_t count, size_t size);
// Returns an array of `count` items with room for one more. The array starts as NULL, and grows only here.
void *array_with_room(void *items, int64_t count, size_t size);
