// `train_gpt recipes` lists the built-in recipes, or prints one of them as a file to start from.
#include "src/commands/commands.h"

static void list(bool as_json) {
    cJSON *all = cJSON_CreateArray();
    for (int i = 0; i < RECIPE_COUNT; i++) {
        const Recipe *recipe = recipe_builtin(i);
        cJSON_AddItemReferenceToArray(all, recipe->json);
        if (!as_json) printf("%-12s %s\n", recipe->name, recipe->summary);
    }
    print_json_if(as_json, all);
}

bool command_recipes(char **arguments, Error *error) {
    const bool as_json = take_flag(arguments, "--json");
    if (take_help_flags(arguments) != HELP_NONE) {
        puts("Usage: train_gpt recipes [--json]               list the built-in recipes\n"
             "       train_gpt recipes NAME [--json]          print one as a file for --recipe FILE.json\n"
             "       train_gpt recipes FILE.json [--json]     check a file's keys and values, and print it");
        return true;
    }
    if (!*arguments) {
        list(as_json);
        return true;
    }
    if (arguments[1] || **arguments == '-')
        return BAD_INPUT(error, "unexpected argument '%s'; see recipes --help",
                         arguments[**arguments != '-']);
    const Recipe *recipe;
    if (!recipe_find(&recipe, *arguments, error)) return false;
    json_print(cJSON_Duplicate(recipe->json, true));
    return true;
}
