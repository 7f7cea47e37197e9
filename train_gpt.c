// amp.c: trains a GPT in narrow number formats, and logs what they do to the gradients.
// This file is the training loop and main. docs/architecture.md is the map of the rest.
#include <inttypes.h>

#include "src/commands/commands.h"
#include "src/injection.h"
#include "src/version.h"

static bool evaluates(const Trainer *trainer, int64_t step) {
    const Settings *s = trainer->settings;
    return s->eval_every > 0 && (step % s->eval_every == 0 || step == s->steps) &&
           dataset_validation_windows(&trainer->experiment->data) > 0;
}

static bool stop_for_skips(const Run *run, const StepReport *last, Error *error) {
    const char *cause =
        !isfinite(last->loss) ? "the forward pass overflows, which no loss scale can help; try a lower --lr"
        : injection_hits(run->trainer.settings->inject, last->step) ? "--inject makes a gradient infinite"
        : run->trainer.model.recipe->loss_scaler
            ? "the backward pass overflows; try a lower --loss-scale or --loss-shrink"
            : "the backward pass overflows; try a lower --loss-shrink or --lr";
    return FAIL(error, STATUS_SAFEGUARD,
                "stopped at step %" PRId64 " after %" PRId64 " skipped steps in a row (--max-skips): %s",
                last->step, run->summary->skips_in_a_row, cause);
}

// A GPU stays busy if the next step is queued before this one's record is read. That is safe unless something
// may need the weights as this step leaves them.
static bool may_run_ahead(const Run *run, int64_t step) {
    const Trainer *t = &run->trainer;
    return t->backend->asynchronous && step < t->settings->steps && !evaluates(t, step) &&
           run->summary->skips_in_a_row + 1 < t->settings->max_skips && !interrupt_requested();
}

static bool training_loop(Run *run, Error *error) {
    Trainer *trainer = &run->trainer;
    const Settings *settings = trainer->settings;
    double started = seconds_now();
    for (int64_t step = 1, launched = 0;; step++) {
        // Forward and backward in the recipe's formats; count the gradients; skip, or apply AdamW.
        if (launched < step) trainer_launch(trainer, ++launched);
        if (may_run_ahead(run, step)) trainer_launch(trainer, ++launched);
        StepRecord record;
        if (!trainer_collect(trainer, step, &record, error)) return false;

        StepReport report = step_report(step, &record, trainer->batch_tokens, trainer->model.parameter_count,
                                        seconds_now() - started);
        report.counted = trainer_counts(trainer, step);
        report.evaluated = evaluates(trainer, step);
        if (report.evaluated && !trainer_evaluate(trainer, &report.val_loss, error)) return false;
        started = seconds_now(); // a step's time includes logging the one before it, but no evaluation
        if (!run_report(run, &report, error)) return false;

        if (step == settings->steps) return true;
        if (run->summary->skips_in_a_row >= settings->max_skips) return stop_for_skips(run, &report, error);
        if (interrupt_requested() && launched == step)
            return FAIL(error, STATUS_INTERRUPTED, "interrupted after step %" PRId64, step);
    }
}

static const struct {
    const char *name;
    Command command;
    bool (*run)(Settings *, TrainingLoop, Error *);
} COMMANDS[] = {{"train", COMMAND_TRAIN, command_train},
                {"compare", COMMAND_COMPARE, command_compare},
                {"bench", COMMAND_BENCH, command_bench}};

static bool has_flag(char **arguments, const char *flag) {
    while (*arguments && strcmp(*arguments, flag) != 0) arguments++;
    return *arguments != NULL;
}

static bool dispatch(char **arguments, Error *error) {
    const char *name = *arguments && **arguments != '-' ? *arguments++ : "train";
    for (size_t i = 0; i < sizeof COMMANDS / sizeof *COMMANDS; i++) {
        if (strcmp(name, COMMANDS[i].name) != 0) continue;
        if (has_flag(arguments, "--help") || has_flag(arguments, "-h")) {
            settings_print_help(COMMANDS[i].command);
            return true;
        }
        if (has_flag(arguments, "--version")) {
            puts("amp.c " AMPC_VERSION);
            return true;
        }
        Settings settings;
        return settings_parse(&settings, COMMANDS[i].command, arguments, error) &&
               COMMANDS[i].run(&settings, training_loop, error);
    }
    return BAD_INPUT(error, "unknown command '%s'; the commands are train, compare and bench, see --help",
                     name);
}

int main(int argc, char **argv) {
    Error error;
    if (dispatch(argv + (argc > 0), &error) &&
        ((fflush(stdout) == 0 && !ferror(stdout)) || write_failed("standard output", &error)))
        return STATUS_DONE;
    for (char *c = error.message; *c; c++) // a name taken from a file or a flag must not break the line
        if ((unsigned char)*c < ' ') *c = '?';
    fprintf(stderr, "train_gpt: %s\n", error.message);
    return (int)error.status;
}
