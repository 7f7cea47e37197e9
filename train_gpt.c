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
        !isfinite(last->loss)
            ? "the forward pass overflows, which no loss scale can help; try a lower --lr, or bf16"
        : injection_hits(run->trainer.settings->inject, last->step)
            ? "--inject makes a gradient infinite"
            : "the backward pass overflows; try a lower --loss-scale or --loss-shrink, or bf16";
    return FAIL(error, STATUS_SAFEGUARD,
                "stopped at step %" PRId64 " after %" PRId64 " skipped steps in a row (--max-skips): %s",
                last->step, run->summary->skips_in_a_row, cause);
}

static bool training_loop(Run *run, Error *error) {
    Trainer *trainer = &run->trainer;
    const Settings *settings = trainer->settings;
    double started = seconds_now();
    for (int64_t step = 1;; step++) {
        trainer_feed(trainer, step);
        trainer_compute_gradients(trainer); // forward and backward, in the recipe's formats
        trainer_update(trainer);            // count the gradients, then skip or apply AdamW
        StepRecord record;
        if (!trainer_read_record(trainer, &record, error)) return false;

        StepReport report = step_report(step, &record, trainer->batch_tokens, trainer->model.parameter_count,
                                        seconds_now() - started);
        report.evaluated = evaluates(trainer, step);
        if (report.evaluated && !trainer_evaluate(trainer, &report.val_loss, error)) return false;
        started = seconds_now(); // a step's time includes logging the one before it, but no evaluation
        if (!run_report(run, &report, error)) return false;

        if (step == settings->steps) return true;
        if (run->summary->skips_in_a_row >= settings->max_skips) return stop_for_skips(run, &report, error);
        if (interrupt_requested())
            return FAIL(error, STATUS_INTERRUPTED, "interrupted after step %" PRId64, step);
    }
}

static const struct {
    const char *name;
    Command command;
    bool (*run)(Settings *, TrainingLoop, Error *);
} COMMANDS[] = {{"train", COMMAND_TRAIN, command_train}, {"compare", COMMAND_COMPARE, command_compare}};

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
    return BAD_INPUT(error, "unknown command '%s'; the commands are train and compare, see --help", name);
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
