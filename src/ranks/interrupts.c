#include "src/ranks/interrupts.h"

#include <signal.h>
#include <stdatomic.h>

#include "src/base/process.h"
#include "src/base/text.h"
#include "src/ranks/ranks.h"

static atomic_bool interrupted;

static void note_interrupt(int number) {
    (void)number;
    interrupted = true;
}

// A second Ctrl-C ends the process at once.
// A second SIGTERM does not, because a scheduler and mpirun may each send one.
void interrupts_catch(void) {
    const struct sigaction always = {.sa_handler = note_interrupt, .sa_flags = SA_RESTART},
                           once = {.sa_handler = note_interrupt,
                                   .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};
    sigaction(SIGINT, &once, NULL);
    sigaction(SIGTERM, &always, NULL);
    sigaction(SIGXCPU, &always, NULL); // A soft limit on CPU time is a scheduler's warning.
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &always, NULL); // nohup keeps it ignored.
}

bool interrupt_requested(void) { return ranks_any(interrupted); }

bool interrupt_ending(const char *when, const char *command, const char *folder, Error *error) {
    char launcher[32] = "";
    if (ranks.count > 1) snprintf(launcher, sizeof launcher, "mpirun -np %d ", ranks.count);
    return FAIL(error, STATUS_INTERRUPTED, "interrupted %s; to go on: %s%s %s%s--resume %s", when, launcher,
                shell_word(process_name()).text, command, *command ? " " : "", shell_word(folder).text);
}
