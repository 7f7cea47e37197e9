#include "src/base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include "src/base/json.h"

static const char *started_as = "train_gpt";

// A closed stream would lend its descriptor to the next file, which would then get what is printed.
// Its stand-in is opened the wrong way round, so that using the stream still fails.
static void reserve_standard_streams(void) {
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++)
        if (fcntl(descriptor, F_GETFD) < 0)
            open("/dev/null", descriptor == STDIN_FILENO ? O_WRONLY : O_RDONLY);
}

static void end_at_cpu_limit(int number) {
    static const char MESSAGE[] = "train_gpt: the limit on CPU time has been reached\n";
    (void)number;
    (void)!write(STDERR_FILENO, MESSAGE, sizeof MESSAGE - 1);
    _exit(STATUS_SYSTEM);
}

// Without this, cJSON would silently leave out whatever it has no memory for.
static void *allocate_for_json(size_t size) { return allocate(size, 1); }

void process_begin(const char *name) {
    if (name) started_as = name;
    reserve_standard_streams();
    signal(SIGPIPE,
           SIG_IGN); // A closed pipe and a limit on a file's size then fail the write, as a full disk does.
    signal(SIGXFSZ, SIG_IGN);
    signal(SIGXCPU, end_at_cpu_limit);
    cJSON_InitHooks(&(cJSON_Hooks){.malloc_fn = allocate_for_json});
}

const char *process_name(void) { return started_as; }

// The cause of an earlier failure is gone by now, so one more write has to find it again.
bool process_flush_output(Error *error) {
    if (fflush(stdout) == 0 && !ferror(stdout)) return true;
    if (write(STDOUT_FILENO, "\n", 1) == 1) errno = EIO;
    return write_failed("standard output", error);
}
