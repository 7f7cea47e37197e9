// A run records its inputs by their SHA-256.
#pragma once

#include <openssl/evp.h>
#include <openssl/sha.h>
#include <string.h>

#include "src/base/files.h"

typedef EVP_MD_CTX Sha256;

// This is a hash in hexadecimal, or "" for none.
typedef struct {
    char text[2 * SHA256_DIGEST_LENGTH + 1];
} Hash;

static inline Sha256 *sha256_begin(void) {
    Sha256 *hash = EVP_MD_CTX_new();
    if (!hash || !EVP_DigestInit_ex(hash, EVP_sha256(), NULL)) exit_out_of_memory(sizeof(SHA256_CTX));
    return hash;
}

static inline void sha256_add(Sha256 *hash, const void *bytes, size_t count) {
    EVP_DigestUpdate(hash, bytes, count);
}

static inline void sha256_end_as_bytes(unsigned char *digest, Sha256 *hash) {
    EVP_DigestFinal_ex(hash, digest, NULL);
    EVP_MD_CTX_free(hash);
}

static inline Hash sha256_end(Sha256 *hash) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    sha256_end_as_bytes(digest, hash);
    Hash result;
    for (size_t i = 0; i < sizeof digest; i++) snprintf(result.text + 2 * i, 3, "%02x", digest[i]);
    return result;
}
