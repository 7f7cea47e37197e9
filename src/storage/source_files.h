// A model that came from Hugging Face carries its config and tokenizer files, byte for byte, through every
// run. They are one JSON object, with each file's name as a key and its bytes in base64.
#pragma once

#include "src/storage/safetensors.h"

// The list has config.json first, and the tokenizer's files from FIRST_TOKENIZER_FILE on.
enum { FIRST_TOKENIZER_FILE = 2, SOURCE_FILE_COUNT = 12 };
extern const char *const SOURCE_FILES[SOURCE_FILE_COUNT];

// Reads those files of the list that the folder has, from number `first` on.
bool source_files_read(cJSON **files, const char *folder, int first, Error *);
// Moves the tokenizer's files of `from` into `files`, and deletes the rest.
void source_files_take_tokenizer(cJSON **files, cJSON *from);
bool source_files_have_tokenizer(const cJSON *files);
// Returns one file, or no data if it is not there. The caller frees it.
Bytes source_file(const cJSON *files, const char *name);
// Writes all but config.json into the folder.
bool source_files_write(const cJSON *files, const char *folder, Error *);

// These put them into a weights file's metadata, and take them out. Without any files, they are NULL.
void source_files_describe(cJSON *header, const cJSON *files);
cJSON *source_files_of(const Safetensors *);
