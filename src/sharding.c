#include "src/sharding.h"

#include "src/ranks.h"

// Enough buckets that most are sent during the backward pass, but none so small that latency dominates it.
enum { WANTED_BUCKETS = 16, SMALLEST_CHUNK = 4096, LARGEST_BUCKET = 32 << 20 };

Sharding sharding_of(int64_t count) {
    const int64_t unit = (int64_t)ranks.count * WIRE_BLOCK;
    const int64_t bucket =
        max_i64(SMALLEST_CHUNK * ranks.count, min_i64(LARGEST_BUCKET, count / WANTED_BUCKETS));
    return (Sharding){count, round_up(count, unit), round_up(bucket, unit)};
}

int64_t shard_size(const Sharding *s) { return s->padded / ranks.count; }

// Where an element of the whole lies, and how many follow it in the same chunk, itself included.
typedef struct {
    int owner;
    int64_t at, run;
} Location;

static Location locate(const Sharding *s, int64_t index) {
    if (!s) return (Location){ranks.rank, index, INT64_MAX};
    const int64_t start = index / s->bucket * s->bucket,
                  chunk = min_i64(s->bucket, s->padded - start) / ranks.count;
    const int64_t within = (index - start) % chunk;
    return (Location){(int)((index - start) / chunk), start / ranks.count + within, chunk - within};
}

int64_t shard_real_count(const Sharding *s) {
    const Location last = locate(s, s->count - 1);
    const int64_t start = (s->count - 1) / s->bucket * s->bucket / ranks.count;
    return ranks.rank < last.owner ? shard_size(s) : ranks.rank == last.owner ? last.at + 1 : start;
}

void parameter_array_write(const ParameterArray *a, int64_t first, const float *values, int64_t count) {
    for (int64_t done = 0, run; done < count; done += run) {
        const Location l = locate(a->sharding, first + done);
        run = min_i64(l.run, count - done);
        if (l.owner == ranks.rank)
            a->backend->upload(a->backend, a->data + l.at, values + done, run * (int64_t)sizeof *values);
    }
}

bool parameter_array_read(const ParameterArray *a, int64_t first, float *values, int64_t count,
                          Error *error) {
    if (!a->sharding && !ranks_leads()) return true;
    for (int64_t done = 0, run; done < count; done += run) {
        const Location l = locate(a->sharding, first + done);
        run = min_i64(l.run, count - done);
        const int64_t bytes = run * (int64_t)sizeof *values;
        if (l.owner == ranks.rank &&
            !a->backend->download(a->backend, values + done, a->data + l.at, bytes, error))
            return ranks_abort(error);
        if (a->sharding) ranks_share(values + done, bytes, l.owner);
    }
    return true;
}
