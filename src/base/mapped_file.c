#include "src/base/mapped_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/numerics/random.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

enum { PIECE = 8 << 20 }; // So much of a file is resident at a time.

static MappedFile *all_files;
static struct sigaction earlier_handler;

// The kernel raises SIGBUS for a page that the file no longer has, or that the disk cannot deliver.
static void replace_with_zeros(int number, siginfo_t *fault, void *context) {
    (void)context;
    for (MappedFile *f = all_files; f; f = f->next) {
        if ((uintptr_t)fault->si_addr - (uintptr_t)f->data >= f->size) continue;
        f->is_damaged = true;
        if (mmap((void *)f->data, f->size, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
            MAP_FAILED)
            return;
    }
    sigaction(number, &earlier_handler, NULL);
    raise(number);
}

static void add_to_all_files(MappedFile *f) {
    static bool handler_is_set;
    if (!handler_is_set)
        sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = replace_with_zeros, .sa_flags = SA_SIGINFO},
                  &earlier_handler);
    handler_is_set = true;
    f->next = all_files;
    if (all_files) all_files->previous = f;
    all_files = f;
}

static bool map(MappedFile *f, int descriptor, const char *path, Error *error) {
    if (fstat(descriptor, &f->as_opened) != 0) return read_failed(path, error);
    if (!S_ISREG(f->as_opened.st_mode)) return BAD_INPUT(error, "%s is not a file", path);
    f->size = (size_t)f->as_opened.st_size;
    void *data = f->size ? mmap(NULL, f->size, PROT_READ, MAP_SHARED, descriptor, 0) : NULL;
    if (data == MAP_FAILED) return FAIL(error, STATUS_SYSTEM, "cannot map %s: %s", path, strerror(errno));
    f->data = data;
    return true;
}

bool mapped_file_open(MappedFile **opened, const char *path, Error *error) {
    *opened = NULL;
    const int descriptor =
        open(path, O_RDONLY | O_NONBLOCK); // A named pipe would otherwise wait for a writer.
    if (descriptor < 0) return read_failed(path, error);
    MappedFile f = {0};
    const bool mapped = map(&f, descriptor, path, error);
    close(descriptor);
    if (!mapped) return false;
    f.path = text_copy(path_absolute(path).text);
    *opened = memcpy(allocate(1, sizeof f), &f, sizeof f);
    add_to_all_files(*opened);
    return true;
}

void mapped_file_close(MappedFile *f) {
    if (!f) return;
    *(f->previous ? &f->previous->next : &all_files) = f->next;
    if (f->next) f->next->previous = f->previous;
    if (f->data) munmap((void *)f->data, f->size);
    free(f->path);
    free(f);
}

void mapped_file_release(const MappedFile *f) { madvise((void *)f->data, f->size, MADV_DONTNEED); }

// This is a sum of mixed words, which costs far less than a hash. `hash` may be NULL.
static uint64_t read_whole(const MappedFile *f, Sha256 *hash) {
    uint64_t sum = 0;
    for (size_t start = 0; start < f->size; start += PIECE) {
        const size_t end = start + PIECE < f->size ? start + PIECE : f->size;
        if (hash) sha256_add(hash, f->data + start, end - start);
        for (size_t at = start; at < end; at += sizeof sum) {
            uint64_t word = 0;
            if (at + sizeof word <= end)
                memcpy(&word, f->data + at, sizeof word);
            else
                memcpy(&word, f->data + at, end - at);
            sum += random_mix(word + at * 0x9E3779B97F4A7C15u);
        }
        madvise((void *)(f->data + start), end - start, MADV_DONTNEED);
    }
    return sum;
}

void mapped_file_hash(MappedFile *f, Sha256 *hash) {
    f->fingerprint = read_whole(f, hash);
    f->has_fingerprint = true;
}

static bool report_change(const MappedFile *f, Error *error) {
    return FAIL(error, STATUS_SYSTEM, "%s was changed, or became unreadable, while it was in use", f->path);
}

bool mapped_file_check(MappedFile *f, Error *error) {
    f->needs_check = false;
    if (f->is_damaged) return report_change(f, error);
    struct stat now;
    const struct stat *then = &f->as_opened;
    // A file that was renamed over, or removed, lives on unchanged in the mapping.
    if (stat(f->path, &now) != 0 || now.st_dev != then->st_dev || now.st_ino != then->st_ino) return true;
    if (now.st_size != then->st_size) return report_change(f, error);
    if (now.st_mtim.tv_sec == then->st_mtim.tv_sec && now.st_mtim.tv_nsec == then->st_mtim.tv_nsec)
        return true;
    if (!f->has_fingerprint || read_whole(f, NULL) != f->fingerprint || f->is_damaged)
        return report_change(f, error);
    f->as_opened = now;
    return true;
}
