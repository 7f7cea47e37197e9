#include "src/base/table.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "src/base/text.h"

enum { LONGEST_CELL = sizeof(Error) }; // A note may be an error's message.

struct Cell {
    char *text;
    const char *colour;
    bool is_note;
};

Table table_begin(const Column *columns, int indent) {
    Table t = {.indent = indent};
    for (; columns[t.column_count].heading; t.column_count++) {
        assert(t.column_count < MAX_COLUMNS);
        t.columns[t.column_count] = columns[t.column_count];
    }
    for (int c = 0; c < t.column_count; c++) table_add(&t, "%s", columns[c].heading);
    return t;
}

void table_add(Table *t, const char *format, ...) {
    char text[LONGEST_CELL];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    t->cells = array_with_room(t->cells, t->cell_count, sizeof *t->cells);
    t->cells[t->cell_count++] = (Cell){.text = text_copy(text_make_printable(text))};
}

void table_add_figure(Table *t, const char *format, double value) {
    if (isfinite(value))
        table_add(t, format, value);
    else
        table_add(t, "-");
}

void table_add_note(Table *t, const char *note) {
    table_add(t, "%s", note);
    t->cells[t->cell_count - 1].is_note = true;
}

void table_colour(Table *t, const char *colour) {
    if (isatty(STDOUT_FILENO) && !getenv("NO_COLOR")) t->cells[t->cell_count - 1].colour = colour;
}

static int next_column(const Table *t, int column, const Cell *cell) {
    return cell->is_note ? 0 : (column + 1) % t->column_count;
}

static void widen_columns(Table *t) {
    for (int i = 0, column = 0; i < t->cell_count; i++) {
        const int length = t->cells[i].is_note ? 0 : text_width(t->cells[i].text);
        if (length > t->columns[column].width) t->columns[column].width = length;
        column = next_column(t, column, &t->cells[i]);
    }
}

// Spaces are only written before a later cell's text, so that no line ends in them.
static void print_cell(int *spaces, const Cell *cell, const Column *column) {
    const int padding = cell->is_note ? 0 : column->width - text_width(cell->text);
    *spaces += column->left ? 0 : padding;
    if (*cell->text) {
        printf("%*s", *spaces, "");
        if (cell->colour)
            printf("\033[%sm%s\033[0m", cell->colour, cell->text);
        else
            fputs(cell->text, stdout);
        *spaces = 0;
    }
    *spaces += 2 + (column->left ? padding : 0);
}

void table_print(Table *t) {
    widen_columns(t);
    for (int i = 0, column = 0, spaces = 0; i < t->cell_count; i++) {
        if (column == 0) spaces = t->indent;
        if (!t->columns[column].hidden) print_cell(&spaces, &t->cells[i], &t->columns[column]);
        column = next_column(t, column, &t->cells[i]);
        if (column == 0) putchar('\n');
    }
    fflush(stdout);
    table_clear(t);
}

void table_clear(Table *t) {
    for (int i = 0; i < t->cell_count; i++) free(t->cells[i].text);
    free(t->cells);
    t->cells = NULL;
    t->cell_count = 0;
}
