// The safetensors container: a little-endian 64-bit length, that many bytes of JSON, then the tensors' data.
#pragma once

#include "kernels/numerics/format.h"
#include "src/json.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "files are read and written in the machine's byte order");

typedef struct {
    Path path;
    void *mapping;
    size_t size;
    cJSON *header;
    const char *data;
    size_t data_size;
} Safetensors;

// A tensor of one or two dimensions. Its data lies inside the file, at any alignment.
typedef struct {
    Format format;
    int rank;
    int64_t rows, cols; // a vector has one row
    const char *data;
} StoredTensor;

// Close the file even if this fails.
bool safetensors_open(Safetensors *, const char *path, Error *);
void safetensors_close(Safetensors *);

bool safetensors_find(StoredTensor *, const Safetensors *, const char *name, Error *);
// NULL if there is no such text.
const char *safetensors_metadata(const Safetensors *, const char *key);
// Elements `first` to `first + count - 1`, as fp32.
void stored_tensor_read(float *values, const StoredTensor *, int64_t first, int64_t count);

// Adds an fp32 tensor to a header, at `*offset` bytes into the data, and moves the offset past it.
void safetensors_describe(cJSON *header, int64_t *offset, const char *name, int rank, int64_t rows,
                          int64_t cols);
// Writes all that comes before the data, and deletes the header.
bool safetensors_write_header(FILE *, cJSON *header);
