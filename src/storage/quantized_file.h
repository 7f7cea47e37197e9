// The packed matrices of a quantized model: their shapes, and their tensors in its file.
// docs/quantization.md gives the format.
#pragma once

#include "src/architecture/parameters.h"
#include "src/base/arena.h"
#include "src/storage/tensor_writer.h"

extern const char *const CODE_NAMES[CODE_KINDS];
// CODE_KINDS if there is none of that name. "fp32" is CODES_NONE.
CodeKind codes_called(const char *name);

// Gives the arrays of a packed parameter their places.
PackedMatrix packed_plan(const ModelConfig *, const Parameter *, Arena *);

// Adds the model's packing to a header's metadata, and reads it back. A file without any is not quantized.
void packed_describe_model(cJSON *header, const ModelConfig *);
bool packed_read_description(ModelConfig *, const Safetensors *, Error *);

void packed_describe(cJSON *header, int64_t *bytes, const ModelConfig *, const Parameter *);
// From the host's memory.
void packed_write(TensorWriter *, const ModelConfig *, const Parameter *, const PackedMatrix *);
// Whether the tensor is one of that parameter's.
bool packed_owns(const Parameter *, const char *tensor);
// Into a back end's memory; with no back end it only checks the tensors.
bool packed_load(Backend *, const PackedMatrix *, const ModelConfig *, const Parameter *, const Safetensors *,
                 Error *);
