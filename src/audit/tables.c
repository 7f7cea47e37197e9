// An audit's report as a person reads it. The long lists are cut to their worst; --json has them whole.
#include "src/audit/auditor.h"

enum { SHOWN = 8 };

static double number_at(const cJSON *object, const char *key) {
    return cJSON_GetNumberValue(json_member(object, key));
}
static const char *text_at(const cJSON *object, const char *key) {
    return cJSON_GetStringValue(json_member(object, key));
}

static void print_figure(const char *format, double value) {
    if (isfinite(value))
        printf(format, value);
    else
        printf("%12s", "-");
}

static void print_window(const cJSON *window) {
    const double low = number_at(window, "min"), high = number_at(window, "max");
    if (!cJSON_IsObject(window))
        puts("none");
    else if (low == LOSS_SCALE_MIN && high == LOSS_SCALE_MAX)
        puts("any");
    else
        printf("2^%.0f to 2^%.0f (%.15g to %.15g)\n", log2(low), log2(high), low, high);
}

static void print_overview(const cJSON *recipes) {
    printf("%-16s%12s%12s%12s%12s  %s\n", "recipe", "loss", "loss scale", "cosine", "rel. error",
           "safe loss scales");
    const cJSON *r;
    cJSON_ArrayForEach (r, recipes) {
        printf("%-16s", text_at(r, "recipe"));
        print_figure("%12.4f", number_at(r, "loss"));
        print_figure("%12.9g", number_at(r, "loss_scale"));
        print_figure("%12.6f", number_at(r, "cosine"));
        if (cJSON_IsTrue(json_member(r, "overflows")))
            printf("%12s", "overflows");
        else
            print_figure("%12.2e", number_at(r, "relative_error"));
        printf("  ");
        print_window(json_member(r, "window"));
    }
}

static void print_worst(const cJSON *rows, const char *recipe, const char *title, bool of_sites) {
    if (cJSON_GetArraySize(rows) == 0) return;
    printf("\n%s: %s, the worst %d of %d\n", recipe, title, (int)min_i64(SHOWN, cJSON_GetArraySize(rows)),
           cJSON_GetArraySize(rows));
    printf("  %-38s%12s%12s\n", "tensor", of_sites ? "format" : "cosine", "rel. error");
    const cJSON *row = rows->child;
    for (int i = 0; row && i < SHOWN; i++, row = row->next) {
        printf("  %-38s", text_at(row, "tensor"));
        if (of_sites)
            printf("%12s", text_at(row, "format"));
        else
            print_figure("%12.6f", number_at(row, "cosine"));
        print_figure("%12.2e", number_at(row, "relative_error"));
        putchar('\n');
    }
}

static void print_suggestion(const cJSON *s) {
    const cJSON *shares = json_member(s, "work_share_by_matmul");
    printf("%s: %.0f%% of the blocks' matmul work is in %s, at a gradient error of %.3g within the budget of "
           "%g\n"
           "  forward %.0f%%, input gradients %.0f%%, weight gradients %.0f%%; the rest is bf16\n",
           text_at(s, "file"), 100 * number_at(s, "work_share"), text_at(s, "format"),
           number_at(s, "relative_error"), number_at(s, "budget"), 100 * number_at(shares, "forward"),
           100 * number_at(shares, "grad_input"), 100 * number_at(shares, "grad_weight"));
}

void audit_print(const cJSON *report) {
    const cJSON *recipes = json_member(report, "recipes"), *suggestion = json_member(report, "suggestion"),
                *r;
    printf("Against fp32, whose loss is %.4f, on %.0f batch%s at loss shrink %g\n\n",
           number_at(report, "loss"), number_at(report, "batches"),
           number_at(report, "batches") == 1 ? "" : "es", number_at(report, "loss_shrink"));
    if (recipes->child) print_overview(recipes);
    cJSON_ArrayForEach (r, recipes) {
        if (number_at(r, "relative_error") == 0) continue;
        if (!cJSON_IsTrue(json_member(r, "overflows")))
            print_worst(json_member(r, "gradients"), text_at(r, "recipe"), "gradients", false);
        print_worst(json_member(r, "sites"), text_at(r, "recipe"),
                    "the whole gradient's error from each site alone", true);
    }
    if (suggestion && recipes->child) putchar('\n');
    if (suggestion) print_suggestion(suggestion);
}
