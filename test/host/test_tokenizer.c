// The text reader, on worked cases and on seeded random texts.
#include <stdlib.h>

#include "kernels/numerics/random.h"
#include "src/data/tokenizer.h"
#include "test/unit.h"

typedef struct {
    bool read;
    Tokens tokens;
    Vocabulary vocabulary;
    Error error;
} Result;

static Result read_text(const char *text, size_t size) {
    Result r = {0};
    const Bytes copy = {memcpy(allocate(size + 1, 1), text, size), size};
    r.read = tokenize(&r.tokens, &r.vocabulary, copy, "text", &r.error);
    free(copy.data);
    return r;
}

static void release(Result r) {
    free(r.tokens.ids);
    free(r.vocabulary.code_points);
}

static size_t put_utf8(char *to, uint32_t c) {
    const size_t length = c < 0x80 ? 1 : c < 0x800 ? 2 : c < 0x10000 ? 3 : 4;
    for (size_t i = length - 1; i > 0; i--, c >>= 6) to[i] = (char)(0x80 | (c & 0x3F));
    to[0] = (char)(length == 1 ? c : (0xF00u >> length & 0xFF) | c);
    to[length] = '\0';
    return length;
}

static uint32_t random_character(uint64_t bits) {
    static const uint32_t RANGES[][2] = {
        {'\n', 1}, {' ', 95}, {0x80, 0x780}, {0x800, 0xD000}, {0x10000, 0x100000}};
    const uint32_t *range = RANGES[bits % LENGTH(RANGES)];
    return range[0] + (uint32_t)(bits >> 8) % range[1];
}

enum { MAX_TEXT = 9000 };

TEST(random_texts_come_back_whole_however_they_were_saved) {
    static char text[4 * MAX_TEXT + 8];
    for (uint64_t trial = 0; trial < 60; trial++) {
        const int64_t count = 1 + (int64_t)(random_bits(0, trial) % MAX_TEXT);
        size_t size = trial & 1 ? put_utf8(text, 0xFEFF) : 0;
        for (int64_t i = 0; i < count; i++) {
            const uint32_t c = random_character(random_bits(trial, (uint64_t)i));
            if (c == '\n' && trial & 2) text[size++] = '\r';
            size += put_utf8(text + size, c);
        }
        const Result r = read_text(text, size);
        assert_true(r.read);
        assert_int_equal(r.tokens.count, count);
        for (int64_t i = 0; i < count; i++)
            assert_int_equal(r.vocabulary.code_points[r.tokens.ids[i]],
                             random_character(random_bits(trial, (uint64_t)i)));
        for (int64_t i = 1; i < r.vocabulary.size; i++)
            assert_true(r.vocabulary.code_points[i - 1] < r.vocabulary.code_points[i]);
        release(r);
    }
}

TEST(bad_bytes_anywhere_are_refused_with_their_offset) {
    static const char *const BAD[] = {"\x80",         "\xE9 ",        "\xC0\xAF",
                                      "\xE0\x80\xAF", "\xED\xA0\x80", "\xF4\x90\x80\x80",
                                      "\xFF\xFE",     "\xE2\x82",     "\xF8\x88\x80\x80\x80"};
    static char text[4 * MAX_TEXT + 16];
    for (uint64_t trial = 0; trial < 90; trial++) {
        size_t size = 0;
        for (uint64_t i = 0; i < random_bits(1, trial) % MAX_TEXT; i++)
            size += put_utf8(text + size, random_character(random_bits(trial, i)));
        char want[48];
        snprintf(want, sizeof want, "byte offset %zu ", size);
        size += (size_t)snprintf(text + size, 16, "%s%s", BAD[trial % LENGTH(BAD)], trial & 1 ? "more" : "");
        const Result r = read_text(text, size);
        assert_false(r.read);
        assert_int_equal(r.error.status, STATUS_BAD_INPUT);
        assert_non_null(strstr(r.error.message, want));
        assert_non_null(strstr(r.error.message, "--tokenizer bytes"));
        release(r);
    }
}

TEST(only_the_return_of_a_line_end_is_dropped) {
    const Result r = read_text("a\r\r\nb\rc\r", 8);
    const int32_t want[] = {2, 1, 0, 3, 1, 4, 1};
    assert_int_equal(r.tokens.count, LENGTH(want));
    assert_memory_equal(r.tokens.ids, want, sizeof want);
    release(r);
}

TEST(utf16_without_a_mark_is_refused) {
    const Result r = read_text("h\0i\0", 4);
    assert_false(r.read);
    assert_non_null(strstr(r.error.message, "byte offset 1"));
    release(r);
}

TEST(the_limit_is_65535_distinct_characters) {
    static char text[4 * 65536 + 1];
    size_t size = 0;
    for (uint32_t i = 0; i < 65535; i++) size += put_utf8(text + size, 0x10000 + i);
    const Result full = read_text(text, size);
    assert_true(full.read);
    assert_int_equal(full.tokens.ids[65534], 65534);
    release(full);
    size += put_utf8(text + size, 'a');
    const Result over = read_text(text, size);
    assert_false(over.read);
    assert_non_null(strstr(over.error.message, "65,535"));
    release(over);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_texts_come_back_whole_however_they_were_saved),
        cmocka_unit_test(bad_bytes_anywhere_are_refused_with_their_offset),
        cmocka_unit_test(only_the_return_of_a_line_end_is_dropped),
        cmocka_unit_test(utf16_without_a_mark_is_refused),
        cmocka_unit_test(the_limit_is_65535_distinct_characters),
    };
    return cmocka_run_group_tests_name("tokenizer", tests, NULL, NULL);
}
