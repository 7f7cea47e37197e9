// amp.c: trains a GPT in narrow number formats, and logs what they do to the gradients.
// This file is the training loop and main. docs/architecture.md is the map of the rest.
#include <inttypes.h>

#include "src/base/version.h"
#include "src/commands/commands.h"
#include "src/diagnose/trace.h"
#include "src/ranks/interrupts.h"
#include "src/ranks/ranks.h"
#include "src/train/injection.h"

static bool is_due(int64_t every, int64_t step, const Settings *s) {
    return every > 0 && (step % every == 0 || step == s->steps);
}

static bool evaluates(const Trainer *t, int64_t step) {
    return is_due(t->settings->eval_every, step, t->settings) &&
           dataset_validation_windows(&t->experiment->data) > 0;
}

// A GPU stays busy if the next step is queued before this one's record is read. That is safe unless something
// may need the weights as this step leaves them.
static bool may_run_ahead(const Run *run, int64_t step) {
    const Trainer *t = &run->trainer;
    const Settings *s = t->settings;
    const bool may_stop = s->stop_on_alarm || t->progress.skips_in_a_row + 1 >= s->max_skips ||
                          (s->rewind_on_spike && t->progress.rewinds >= s->max_rewinds);
    return t->backend->asynchronous && step < s->steps && !may_stop && !evaluates(t, step) &&
           !is_due(s->checkpoint_every, step, s) && !trainer_injects_weight_fault(t, step + 1) &&
           !trace_is_due(s, step + 1) && !monitor_holds_next_step(&run->watch, step) &&
           !trainer_asks_for_amaxes(t);
}

// Waits for a step that has been launched, and evaluates the result if that is due.
static bool finish_step(StepReport *report, Trainer *t, int64_t step, double started, Error *error) {
    StepRecord record;
    if (!trainer_collect(t, step, &record, error)) return false;
    *report = step_report(step, &record, t->batch_tokens, t->model.parameter_count, seconds_now() - started);
    report->counted = trainer_counts(t, step);
    report->bytes_sent = exchange_bytes_sent(&t->exchange, model_state_bytes(&t->model));
    report->evaluated = evaluates(t, step);
    progress_advance(&t->progress, t->settings, report->loss, record.skipped);
    return !report->evaluated || trainer_evaluate(t, &report->val_loss, error);
}

static bool stop_for_skips(const Trainer *t, const StepReport *last, Error *error) {
    const char *cause =
        !isfinite(last->loss)
            ? "the forward pass overflows, which no loss scale can help; see any alarm above, or lower --lr"
        : injection_hits(t->settings->inject, INJECT_OVERFLOW, last->step, ANY_RANK)
            ? "--inject makes a gradient infinite"
        : t->model.recipe->features & RECIPE_LOSS_SCALE
            ? "the backward pass overflows; try a lower --loss-scale or --loss-shrink"
            : "the backward pass overflows; try a lower --loss-shrink or --lr";
    return FAIL(error, STATUS_SAFEGUARD,
                "stopped at step %" PRId64 " after %" PRId64 " skipped steps in a row (--max-skips): %s",
                last->step, t->progress.skips_in_a_row, cause);
}

// A resumed run knows of the alarm, and goes past it.
static bool stop_for_alarm(Run *run, const Alarm *alarm, Error *error) {
    if (run->trainer.settings->checkpoint_every > 0 && !run_checkpoint(run, SAVE_NOW, error)) return false;
    return FAIL(error, STATUS_SAFEGUARD,
                "stopped at step %" PRId64 " by the alarm %s in %s (--stop-on-alarm)", alarm->step,
                alarm_kind_name(alarm->kind), alarm->tensor);
}

// Every rank runs it, and takes the same turns: each depends only on figures that all ranks share.
static bool training_loop(Run *run, Error *error) {
    Trainer *t = &run->trainer;
    const Settings *s = t->settings;
    bool interrupted = false;
    // A step's time includes logging and watching the one before, but no evaluation, trace or save.
    double started = seconds_now();
    for (int64_t launched = t->progress.step; t->progress.step < s->steps;) {
        const int64_t step = t->progress.step + 1;
        if (trainer_injects_weight_fault(t, step) && !trainer_inject_weight_fault(t, step, error))
            return false;
        if (trace_is_due(s, step)) {
            if (!trace_step(t, &run->journal, step, error)) return false;
            started = seconds_now();
        }
        // Forward and backward in the recipe's formats; count the gradients; skip, or apply AdamW.
        if (launched < step) trainer_launch(t, ++launched);
        if (!interrupted && may_run_ahead(run, step)) trainer_launch(t, ++launched);
        StepReport report;
        if (!finish_step(&report, t, step, started, error)) return false;
        started = seconds_now();
        const int known_alarms = run->watch.alarms.count;
        if (!run_report(run, &report, error)) return false;

        if (s->stop_on_alarm && run->watch.alarms.count > known_alarms)
            return stop_for_alarm(run, &run->watch.alarms.items[known_alarms], error);
        if (s->rewind_on_spike && progress_needs_rewind(&t->progress, report.loss)) {
            if (!run_rewind(run, report.loss, error)) return false;
            launched = t->progress.step;
            started = seconds_now();
            continue;
        }
        const bool last = step == s->steps;
        if (!last && t->progress.skips_in_a_row >= s->max_skips) return stop_for_skips(t, &report, error);
        interrupted = interrupt_requested();
        const bool stopping = interrupted && launched == step && !last;
        if (stopping || is_due(s->checkpoint_every, step, s)) {
            if (!run_checkpoint(run, stopping || last ? SAVE_NOW : SAVE_BEHIND_TRAINING, error)) return false;
            started = seconds_now();
        }
        if (stopping)
            return FAIL(error, STATUS_INTERRUPTED, "interrupted after step %" PRId64 "; --resume %s goes on",
                        step, run->journal.summary->dir.text);
    }
    return true;
}

static bool run_command(Command command, Settings *s, Error *error) {
    if (command == COMMAND_TRAIN) return command_train(s, training_loop, error);
    if (command == COMMAND_COMPARE) return command_compare(s, training_loop, error);
    if (ranks.count > 1)
        return BAD_INPUT(error, "%s uses one device; run it without mpirun", command_name(command));
    if (command == COMMAND_BENCH) return command_bench(s, error);
    if (!*s->model)
        return BAD_INPUT(error, "%s needs --model, with a run's folder or a Hugging Face GPT-2 folder",
                         command_name(command));
    switch (command) {
    case COMMAND_AUDIT: return command_audit(s, error);
    case COMMAND_EVAL: return command_eval(s, error);
    case COMMAND_SAMPLE: return command_sample(s, error);
    case COMMAND_TOKENIZE: return command_tokenize(s, error);
    case COMMAND_EXPORT: return command_export(s, error);
    default: return command_quantize(s, error);
    }
}

static bool dispatch(char **arguments, Error *error) {
    const char *name = *arguments && **arguments != '-' ? *arguments++ : "train";
    if (strcmp(name, "recipes") == 0) return ON_FIRST_RANK(command_recipes(arguments, error), error);
    if (strcmp(name, "formats") == 0) return ON_FIRST_RANK(command_formats(arguments, error), error);
    for (Command command = COMMAND_TRAIN; command <= COMMAND_QUANTIZE; command <<= 1) {
        if (strcmp(name, command_name(command)) != 0) continue;
        if (take_flag(arguments, "--help") || take_flag(arguments, "-h")) {
            if (ranks_leads()) settings_print_help(command);
            return true;
        }
        if (take_flag(arguments, "--version")) {
            if (ranks_leads()) puts("amp.c " AMPC_VERSION);
            return true;
        }
        Settings settings;
        return ranks_agree(settings_parse(&settings, command, arguments, error), error) &&
               run_command(command, &settings, error);
    }
    return BAD_INPUT(error, "unknown command '%s'; --help lists the commands", name);
}

int main(int argc, char **argv) {
    Error error;
    const bool done = ranks_start(&error) && dispatch(argv + (argc > 0), &error) &&
                      ((fflush(stdout) == 0 && !ferror(stdout)) || write_failed("standard output", &error));
    if (!done && ranks_leads()) fprintf(stderr, "train_gpt: %s\n", error_line(&error));
    fflush(stdout);
    ranks_finish();
    return done ? STATUS_DONE : (int)error.status;
}
