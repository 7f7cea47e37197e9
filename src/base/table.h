// Prints a table on stdout, with each column as wide as its widest cell.
#pragma once

#include <stdbool.h>

// A list of columns ends with one that has no heading.
typedef struct {
    const char *heading;
    bool left;   // Text is aligned to the left, and numbers to the right.
    int width;   // A table that is printed row by row needs a least width, since it cannot look ahead.
    bool hidden; // The column's cells are added, but not printed.
} Column;

enum { MAX_COLUMNS = 48 };

typedef struct Cell Cell;

typedef struct {
    Column columns[MAX_COLUMNS];
    int column_count;
    int indent;
    Cell *cells; // These have yet to be printed.
    int cell_count;
} Table;

Table table_begin(const Column *, int indent);

// Cells fill the rows from left to right.
__attribute__((format(printf, 2, 3))) void table_add(Table *, const char *format, ...);
// A figure that is not finite shows as "-".
void table_add_figure(Table *, const char *format, double value);
// The note takes the rest of the row, and widens no column. A row of only an empty note is a blank line.
void table_add_note(Table *, const char *note);
// Gives the last cell an ANSI colour, such as "1;31", if stdout is a terminal that wants colours.
void table_colour(Table *, const char *colour);

// Prints the rows that were added since the last call, and frees them.
void table_print(Table *);
// Frees them without printing.
void table_clear(Table *);
