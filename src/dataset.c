#include "src/dataset.h"

#include <inttypes.h>
#include <openssl/sha.h>
#include <stdlib.h>

#include "kernels/numerics/random.h"

enum { MAX_VALIDATION_WINDOWS = 256 };

static bool read_tokens(Dataset *data, Vocabulary *vocabulary, const Settings *settings, Error *error) {
    if (!settings_given(settings, settings->data) && !path_exists(settings->data))
        return BAD_INPUT(error,
                         "%s is missing: pass --data FILE, or download it with `make data` (once installed, "
                         "with share/amp.c/data/get_tinyshakespeare.sh)",
                         settings->data);
    Bytes text;
    if (!file_read(&text, settings->data, (size_t)2 << 30, "2 GiB", error)) return false;
    unsigned char digest[SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)text.data, text.size, digest);
    for (size_t i = 0; i < sizeof digest; i++) snprintf(data->sha256 + 2 * i, 3, "%02x", digest[i]);
    const bool tokenized = tokenize(&data->tokens, vocabulary, text, settings->data, error);
    free(text.data);
    return tokenized;
}

bool dataset_open(Dataset *data, Vocabulary *vocabulary, const Settings *settings, Error *error) {
    *data = (Dataset){.context = settings->context};
    if (!read_tokens(data, vocabulary, settings, error)) return false;
    const int64_t count = data->tokens.count;
    if (count == 0) return BAD_INPUT(error, "%s is empty", settings->data);
    data->train_count = count - (int64_t)((double)count * settings->val_fraction);
    if (data->train_count > data->context) return true;
    return BAD_INPUT(error,
                     "%s is too short: it has %" PRId64 " tokens to train on, and --context %" PRId64
                     " needs %" PRId64 "%s",
                     settings->data, data->train_count, data->context, data->context + 1,
                     count > data->context ? "; --val-fraction 0 would free the held-out ones" : "");
}

void dataset_make_random(Dataset *data, int64_t vocab, int64_t context) {
    const int64_t count = context + (1 << 20);
    *data = (Dataset){{allocate((size_t)count, sizeof(uint16_t)), count}, count, context, ""};
    for (int64_t i = 0; i < count; i++)
        data->tokens.ids[i] =
            (uint16_t)(random_bits(0, (uint64_t)i) % (uint64_t)min_i64(vocab, MAX_CHARACTERS));
}

void dataset_close(Dataset *data) { free(data->tokens.ids); }

// The row wraps round to token 0 at `end`.
static void fill_row(Batch batch, int64_t row, const Dataset *data, int64_t start, int64_t end) {
    for (int64_t t = 0; t < data->context; t++) {
        batch.inputs[row * data->context + t] = data->tokens.ids[start];
        start = start + 1 < end ? start + 1 : 0;
        batch.targets[row * data->context + t] = data->tokens.ids[start];
    }
}

void dataset_train_batch(Batch batch, const Dataset *data, const Settings *settings, uint64_t first_row,
                         int64_t reordering) {
    const bool sequential = strcmp(settings->data_order, "sequential") == 0;
    const uint64_t count = (uint64_t)data->train_count, context = (uint64_t)data->context;
    uint64_t key = random_key((uint64_t)settings->seed, STREAM_DATA_ORDER);
    if (reordering > 0) key = random_key(key, (uint64_t)reordering);
    const uint64_t shift = reordering > 0 ? 1 + key % (count - 1) : 0;
    for (int64_t row = 0; row < batch.rows; row++) {
        const uint64_t number = first_row + (uint64_t)row;
        const uint64_t start = sequential ? (number % count * context + shift) % count
                                          : random_bits(key, number) % (count - context);
        fill_row(batch, row, data, (int64_t)start, data->train_count);
    }
}

int64_t dataset_validation_windows(const Dataset *data) {
    return min_i64(MAX_VALIDATION_WINDOWS,
                   max_i64(0, data->tokens.count - data->train_count - 1) / data->context);
}

void dataset_validation_batch(Batch batch, const Dataset *data, int64_t first_window) {
    const int64_t span = data->tokens.count - data->train_count - 1 - data->context;
    const int64_t gaps = max_i64(1, dataset_validation_windows(data) - 1);
    for (int64_t row = 0; row < batch.rows; row++)
        fill_row(batch, row, data, data->train_count + (first_window + row) * span / gaps,
                 data->tokens.count);
}
