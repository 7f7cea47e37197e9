#include "src/base/table.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_COLUMNS = 16 };

typedef struct {
    char text[256];
} Cell;

static Cell cell_of(const cJSON *value) {
    Cell cell = {"-"};
    const double number = cJSON_IsRaw(value) ? strtod(value->valuestring, NULL) : value->valuedouble;
    if (cJSON_IsString(value))
        snprintf(cell.text, sizeof cell.text, "%s", value->valuestring);
    else if (!cJSON_IsNull(value))
        snprintf(cell.text, sizeof cell.text,
                 number == floor(number) && fabs(number) < 1e15 ? "%.0f" : "%.9g", number);
    return cell;
}

static void print_row(const cJSON *row, const int *widths, bool keys) {
    for (const cJSON *value = row->child; value; value = value->next, widths++)
        printf("%-*s%s", value->next ? *widths : 0, keys ? value->string : cell_of(value).text,
               value->next ? "  " : "\n");
}

static void print_columns(const cJSON *rows) {
    int widths[MAX_COLUMNS] = {0};
    const cJSON *row;
    cJSON_ArrayForEach (row, rows) {
        int *width = widths;
        for (const cJSON *value = row->child; value; value = value->next, width++)
            *width =
                (int)fmax(*width, fmax((double)strlen(value->string), (double)strlen(cell_of(value).text)));
    }
    if (rows->child) print_row(rows->child, widths, true);
    cJSON_ArrayForEach (row, rows) print_row(row, widths, false);
}

void plain_table_print(const cJSON *json) {
    if (cJSON_IsArray(json)) {
        print_columns(json);
        return;
    }
    const cJSON *value;
    cJSON_ArrayForEach (value, json) {
        if (cJSON_IsArray(value)) {
            putchar('\n');
            print_columns(value);
        } else {
            printf("%-10s %s\n", value->string, cell_of(value).text);
        }
    }
}
