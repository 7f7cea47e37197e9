// Reading and writing whole files, with errors that name the file.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "kernels/error.h"

enum { PATH_SIZE = 4096 };

typedef struct {
    char text[PATH_SIZE];
} Path;

// Returns folder/name. A path that is too long comes out empty, which nothing can open.
Path path_join(const char *folder, const char *name);
// Resolves links and dots. A path that cannot be resolved, such as a pipe's, stays as it is.
Path path_absolute(const char *path);
Path path_parent(const char *path);
bool path_exists(const char *path);
bool path_is_folder(const char *path);
// Returns 0 if there is no such file.
int64_t file_size(const char *path);
// Works like mkdir -p.
bool make_folders(const char *path, Error *);
// Sets the error from errno, and returns false.
bool cannot_create(const char *folder, Error *);

typedef struct {
    char *data; // A NUL follows the last byte. The caller frees it.
    size_t size;
} Bytes;

// This also reads pipes. `limit_text` is the limit as a person would say it.
bool file_read(Bytes *, const char *path, size_t limit, const char *limit_text, Error *);

// Sets the error from errno, and returns false.
bool write_failed(const char *path, Error *);

#define TEMPORARY_SUFFIX ".tmp"

// This file appears whole or not at all: it is written under another name, synced and renamed.
typedef struct {
    FILE *stream;
    Path path, temporary;
} AtomicFile;

bool atomic_file_open(AtomicFile *, const char *path, Error *);
bool atomic_file_commit(AtomicFile *, Error *);
void atomic_file_discard(AtomicFile *);

// Returns zeroed memory for bookkeeping. A process that cannot get even that ends with status 1.
void *allocate(size_t count, size_t size);
// Returns an array of `count` items with room for one more. The array starts as NULL, and grows only here.
void *array_with_room(void *items, int64_t count, size_t size);
