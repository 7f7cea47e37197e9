#include "src/ranks/interrupts.h"

#include <signal.h>
#include <stdatomic.h>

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
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &always, NULL); // nohup keeps it ignored.
    signal(SIGPIPE, SIG_IGN); // A closed pipe for the progress is no reason to lose the run.
    signal(SIGXFSZ, SIG_IGN); // A file-size limit is then a failed write, like a full disk.
}

bool interrupt_requested(void) { return ranks_any(interrupted); }
