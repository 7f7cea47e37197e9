// The choice of a token, and the text that tokens make.
#include <stdlib.h>

#include "src/infer/sampler.h"
#include "test/unit.h"

enum { COUNT = 6, DRAWS = 10000 };

static void check_shares(double temperature, int64_t top_k, const bool *allowed) {
    static const float LOGITS[COUNT] = {-1, 2, 0.5f, -3, 0.5f, 1};
    double seen[COUNT] = {0}, want[COUNT], total = 0;
    for (int draw = 0; draw < DRAWS; draw++) {
        float logits[COUNT];
        memcpy(logits, LOGITS, sizeof logits);
        seen[choose_token(logits, COUNT, temperature, top_k, (draw + 0.5) / DRAWS)] += 1.0 / DRAWS;
    }
    for (int i = 0; i < COUNT; i++)
        total += want[i] = allowed[i] ? exp((LOGITS[i] - 2) / fmax(temperature, 1e-9)) : 0;
    for (int i = 0; i < COUNT; i++) assert_near(seen[i], want[i] / total, 1.5 / DRAWS);
}

TEST(tokens_come_as_often_as_the_softmax_says) {
    check_shares(1, 0, (bool[]){1, 1, 1, 1, 1, 1});
    check_shares(3, 99, (bool[]){1, 1, 1, 1, 1, 1});
    check_shares(0.5, 2, (bool[]){0, 1, 0, 0, 0, 1});
    check_shares(2, 3, (bool[]){0, 1, 1, 0, 1, 1}); // a tie
    check_shares(2, 5, (bool[]){1, 1, 1, 0, 1, 1});
    check_shares(0, 0, (bool[]){0, 1, 0, 0, 0, 0});
    check_shares(1e-300, 0, (bool[]){0, 1, 0, 0, 0, 0});
}

TEST(a_stream_holds_back_half_a_character_and_replaces_what_is_none) {
    Bytes text = {0};
    TextStream stream = {.stream = open_memstream(&text.data, &text.size)};
    text_stream_write(&stream, "a\xF0\x9F", 3);
    fflush(stream.stream);
    assert_string_equal(text.data, "a");
    text_stream_write(&stream, "\x99\x82\x80\xE6z\xC3", 6);
    text_stream_end(&stream);
    fclose(stream.stream);
    assert_string_equal(text.data, "a\U0001F642\uFFFD\uFFFDz\uFFFD");
    free(text.data);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_come_as_often_as_the_softmax_says),
        cmocka_unit_test(a_stream_holds_back_half_a_character_and_replaces_what_is_none),
    };
    return cmocka_run_group_tests_name("sampler", tests, NULL, NULL);
}
