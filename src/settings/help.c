// --help, from the table.
#include "src/recipe/recipe.h"
#include "src/settings/table.h"

static const char USAGE[] =
    "Usage: train_gpt [train] [FLAGS]    train one model\n"
    "       train_gpt compare [FLAGS]    train one per recipe, shrink and seed, and compare them\n"
    "       train_gpt audit [FLAGS]      measure what recipes do to a trained model's gradients\n"
    "       train_gpt eval [FLAGS]       a model's loss and perplexity on a file\n"
    "       train_gpt sample [FLAGS]     continue a prompt\n"
    "       train_gpt tokenize [FLAGS]   print a text's token ids, or write them as a shard\n"
    "       train_gpt export [FLAGS]     write a model as a folder that transformers loads\n"
    "       train_gpt quantize [FLAGS]   pack a model into 4 or 8 bits, or compare the ways to\n"
    "       train_gpt bench [FLAGS]      time matmuls per format, and a model's steps per recipe\n"
    "       train_gpt recipes [NAME]     list the recipes, or print one as a file\n"
    "       train_gpt formats ...        look into number formats; see formats --help\n"
    "       train_gpt --version\n";

// The table has those of training.
static const char *default_of(const Setting *s, Command command) {
    if (command >= COMMAND_AUDIT && strcmp(s->key, "context") == 0) return "[the model's]";
    if (command > COMMAND_AUDIT && strcmp(s->key, "recipe") == 0) return "fp32";
    if (command > COMMAND_AUDIT && strcmp(s->key, "out") == 0)
        return command == COMMAND_TOKENIZE   ? "[no file]"
               : command == COMMAND_QUANTIZE ? "[required without --compare]"
                                             : "[required]";
    return s->fallback;
}

static void print_row(const Setting *s, const char *fallback) {
    char usage[96];
    snprintf(usage, sizeof usage, "--%s%s %s", s->kind == KIND_BOOLEAN ? "[no-]" : "",
             setting_flag(s).text + 2, s->value);
    const bool bracketed = fallback[0] == '[';
    const char *gap = strlen(usage) > 26 ? "\n                            " : "";
    printf("  %-26s%s %s %s%s%s\n", usage, gap, s->help, bracketed ? "" : "[", fallback,
           bracketed ? "" : "]");
}

void settings_print_help(Command command) {
    printf("%s\nThe flags of %s\n", USAGE, command_name(command));
    puts("  --config FILE.json         settings as JSON (--loss-shrink is \"loss_shrink\"); flags win over "
         "it");
    const char *heading = NULL;
    bool takes_recipe = false;
    for (const Setting *s = SETTINGS; s < SETTINGS + SETTING_COUNT; s++) {
        if (s->heading) heading = s->heading;
        if (!setting_in_command(s, command)) continue;
        if (heading) printf("\n%s\n", heading);
        heading = NULL;
        Setting row = *s;
        if (command == COMMAND_TOKENIZE && strcmp(s->key, "data") == 0) row.help = "the text";
        if (command == COMMAND_TOKENIZE && strcmp(s->key, "out") == 0)
            row.value = "FILE", row.help = "the shard to write";
        print_row(&row, default_of(s, command));
        takes_recipe |= strcmp(s->key, "recipe") == 0;
    }
    if (takes_recipe) puts("\nRecipes");
    for (int i = 0; takes_recipe && i < RECIPE_COUNT; i++)
        printf("  %-26s %s\n", recipe_builtin(i)->name, recipe_builtin(i)->summary);
    puts("\nExit status: 0 done, 1 the system failed, 2 bad input, 3 a safeguard stopped the run, 130 "
         "interrupted.");
}
