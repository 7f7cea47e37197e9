// Reads a tensor of any size in pieces that fit a core's cache, on all threads.
// The pieces' results are merged in order, so no figure depends on the number of threads.
#pragma once

#include "kernels/host/pool.h"
#include "src/inspect/survey.h"

enum { PIECE_VALUES = 1 << 15, PIECE_BUFFERS = 3 };

// A piece is some whole rows, or else whole blocks of one long row.
typedef struct {
    int64_t first; // the index of its first value in the tensor
    int64_t rows, cols;
} Piece;

// Each thread has a back end of its own.
typedef struct {
    Backend *backend;
    float *buffers[PIECE_BUFFERS]; // [PIECE_VALUES] each; the first holds the piece's values
    DelayedScale *scale;
} Reader;

typedef struct {
    Pool *pool;
    Reader *readers;
    int threads;
} Scanner;

typedef struct {
    size_t result_bytes; // A result starts as zeros.
    void (*measure)(void *result, const Reader *, Piece, const void *context);
    void (*merge)(void *context, const void *result, Piece);
} ScanPass;

// Close it even if this fails.
bool scanner_open(Scanner *, const char *isa, int threads, Error *);
void scanner_close(Scanner *);
// It lets go of the pages of the subject, of its moments and of its repeat as it goes.
void scanner_run(const Scanner *, const Subject *, const ScanPass *, void *context);
