#include "src/settings/near_names.h"

#include <ctype.h>

#include "kernels/numerics/scalar.h"

enum { LONGEST = 40 };

// The name stands between two underscores, so that each of its words does too.
typedef struct {
    char text[LONGEST + 3];
    int length;
} Words;

static Words words_of(const char *name) {
    Words w = {.text = "_", .length = 1};
    for (; *name && w.length <= LONGEST; name++)
        w.text[w.length++] = (char)(*name == '-' ? '_' : tolower((unsigned char)*name));
    w.text[w.length++] = '_';
    return w;
}

// Counts the insertions, deletions, replacements and swaps of neighbours that turn one into the other.
static int64_t edits_between(const Words *a, const Words *b) {
    int64_t d[LONGEST + 3][LONGEST + 3];
    for (int i = 0; i <= a->length; i++) {
        for (int j = 0; j <= b->length; j++) {
            d[i][j] = i + j;
            if (i == 0 || j == 0) continue;
            d[i][j] = min_i64(d[i - 1][j - 1] + (a->text[i - 1] != b->text[j - 1]),
                              1 + min_i64(d[i - 1][j], d[i][j - 1]));
            if (i > 1 && j > 1 && a->text[i - 1] == b->text[j - 2] && a->text[i - 2] == b->text[j - 1])
                d[i][j] = min_i64(d[i][j], d[i - 2][j - 2] + 1);
        }
    }
    return d[a->length][b->length];
}

double name_distance(const char *typed, const char *key) {
    const Words a = words_of(typed), b = words_of(key);
    const int64_t edits = edits_between(&a, &b), letters = min_i64(a.length, b.length) - 2;
    const bool is_typo = edits <= (letters + 3) / 5;
    const bool has_the_words = strstr(a.text, b.text) || strstr(b.text, a.text); // batch_size has batch
    const bool is_shortened = a.length - 2 >= 4 && strncmp(a.text, b.text, (size_t)a.length - 1) == 0;
    const bool is_spelled_out = letters >= 3 && strncmp(a.text, b.text, (size_t)b.length - 1) == 0;
    return is_typo || is_shortened || ((has_the_words || is_spelled_out) && edits <= 2 * letters)
               ? (double)edits
               : INFINITY;
}

const char *nearest_choice(const char *typed, const Choice *choices) {
    const char *nearest = NULL;
    double least = INFINITY;
    for (const Choice *c = choices; c->name; c++) {
        const double distance = name_distance(typed, c->name);
        if (distance < least) nearest = c->name;
        least = fmin(least, distance);
    }
    return nearest;
}
