#include "src/ranks/sharding.h"

#include <assert.h>
#include <stdlib.h>

#include "src/base/files.h"
#include "src/ranks/ranks.h"

static_assert((int)COMM_BLOCK % MOMENT_BLOCK == 0, "a block of moments must have one owner");

// Most buckets should be sent during the backward pass, but none should be so small that latency dominates.
enum { WANTED_BUCKETS = 16, SMALLEST_CHUNK = 4096, LARGEST_BUCKET = 32 << 20 };

Sharding sharding_of(int64_t count) {
    const int64_t unit = (int64_t)ranks.count * COMM_BLOCK;
    const int64_t bucket =
        max_i64(SMALLEST_CHUNK * ranks.count, min_i64(LARGEST_BUCKET, count / WANTED_BUCKETS));
    return (Sharding){count, round_up(count, unit), round_up(bucket, unit)};
}

int64_t shard_size(const Sharding *s) { return s->padded / ranks.count; }

typedef struct {
    int owner;
    int64_t at;  // the element's index in its owner's shard
    int64_t run; // the elements from it to the end of its chunk
} Location;

static Location locate(const Sharding *s, int64_t index) {
    if (!s) return (Location){ranks.rank, index, INT64_MAX};
    const int64_t start = index / s->bucket * s->bucket,
                  chunk = min_i64(s->bucket, s->padded - start) / ranks.count;
    const int64_t within = (index - start) % chunk;
    return (Location){(int)((index - start) / chunk), start / ranks.count + within, chunk - within};
}

int64_t shard_place(const Sharding *s, int64_t index) {
    const Location l = locate(s, index);
    return l.owner == ranks.rank ? l.at : -1;
}

int64_t shard_real_count(const Sharding *s) {
    const Location last = locate(s, s->count - 1);
    const int64_t start = (s->count - 1) / s->bucket * s->bucket / ranks.count;
    if (ranks.rank < last.owner) return shard_size(s);
    return ranks.rank == last.owner ? last.at + 1 : start;
}

int64_t parameter_array_bytes(const ParameterArray *a, int64_t count) {
    return a->coding ? ceil_div(count, MOMENT_BLOCK) * (int64_t)sizeof(MomentBlock)
                     : count * format_bytes(a->format);
}

static bool holds_floats(const ParameterArray *a) { return !a->coding && a->format == FORMAT_FP32; }

static char *address_of(const ParameterArray *a, void *stored, int64_t index) {
    return (char *)stored + parameter_array_bytes(a, index);
}

static void encode(const ParameterArray *a, void *stored, const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i += a->coding ? MOMENT_BLOCK : 1) {
        if (a->coding)
            moment_block_encode((MomentBlock *)stored + i / MOMENT_BLOCK, values + i,
                                (int)min_i64(MOMENT_BLOCK, count - i), a->coding == CODING_SIGNED);
        else
            format_store_code(a->format, stored, i, format_encode(a->format, values[i], false));
    }
}

static void decode(const ParameterArray *a, float *values, const void *stored, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (a->coding) {
            const MomentBlock *block = (const MomentBlock *)stored + i / MOMENT_BLOCK;
            values[i] =
                moment_decode(block->codes[i % MOMENT_BLOCK], block->amax, a->coding == CODING_SIGNED);
        } else {
            values[i] = format_load(a->format, stored, i);
        }
    }
}

static void upload_run(const ParameterArray *a, int64_t at, const float *values, int64_t count) {
    const int64_t bytes = parameter_array_bytes(a, count);
    void *codes = holds_floats(a) ? NULL : allocate((size_t)bytes, 1);
    if (codes) encode(a, codes, values, count);
    a->backend->upload(a->backend, address_of(a, a->data, at), codes ? codes : values, bytes);
    free(codes);
}

void parameter_array_write(const ParameterArray *a, int64_t first, const float *values, int64_t count) {
    for (int64_t done = 0, run; done < count; done += run) {
        const Location l = locate(a->sharding, first + done);
        run = min_i64(l.run, count - done);
        if (l.owner == ranks.rank) upload_run(a, l.at, values + done, run);
    }
}

// Reads elements of the whole array, in the format that they are stored in.
static bool gather(const ParameterArray *a, int64_t first, void *stored, int64_t count, Error *error) {
    if (!a->backend) {
        memcpy(stored, address_of(a, a->data, first), (size_t)parameter_array_bytes(a, count));
        return true;
    }
    // A queued step has collectives of its own, which must end on every rank before the hosts begin theirs.
    if (a->sharding && !a->backend->synchronize(a->backend, error)) return ranks_abort(error);
    for (int64_t done = 0, run; done < count; done += run) {
        const Location l = locate(a->sharding, first + done);
        run = min_i64(l.run, count - done);
        const int64_t bytes = parameter_array_bytes(a, run);
        char *to = address_of(a, stored, done);
        if (l.owner == ranks.rank &&
            !a->backend->download(a->backend, to, address_of(a, a->data, l.at), bytes, error))
            return ranks_abort(error);
        if (a->sharding) ranks_share(to, bytes, l.owner);
    }
    return true;
}

bool parameter_array_read(const ParameterArray *a, int64_t first, float *values, int64_t count,
                          Error *error) {
    if (!a->sharding && !ranks_leads()) return true;
    if (holds_floats(a)) return gather(a, first, values, count, error);
    void *codes = allocate((size_t)parameter_array_bytes(a, count), 1);
    const bool read = gather(a, first, codes, count, error);
    if (read) decode(a, values, codes, count);
    free(codes);
    return read;
}

// The other ranks take part only for the sake of their shards, and keep nothing.
bool parameter_array_snapshot(ParameterArray *a, void *memory, int64_t count, Error *error) {
    const bool relays = !ranks_leads() && a->sharding;
    const int64_t piece = a->sharding ? a->sharding->bucket : count;
    void *passing = relays ? allocate((size_t)parameter_array_bytes(a, piece), 1) : NULL;
    bool read = true;
    for (int64_t at = 0; read && (ranks_leads() || relays) && at < count; at += piece)
        read = gather(a, at, relays ? passing : address_of(a, memory, at), min_i64(piece, count - at), error);
    free(passing);
    *a = (ParameterArray){.data = memory, .format = a->format, .coding = a->coding};
    return read;
}
