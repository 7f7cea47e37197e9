// Lists each launch of a plain and of a counted step with its time, and times the step's graph.
// With --untimed it only lists them, which the simulator's dry mode can do at any size.
#include <stdlib.h>

#include "bench/harness.h"
#include "src/settings/settings.h"

enum { REPEATS = 3, HEAD_START_MS = 10 };

static void list_launch(void *launches, const Launch *launch) {
    cJSON *json = json_append_object(launches);
    cJSON_AddStringToObject(json, "name", launch->work.name);
    cJSON_AddNumberToObject(json, "blocks", (double)launch->blocks);
    cJSON_AddNumberToObject(json, "bytes", (double)launch->work.bytes);
    cJSON_AddNumberToObject(json, "flops", (double)launch->work.flops);
    if (launch->gemm) cJSON_AddItemToObject(json, "product", gemm_to_json(launch->gemm));
}

static cJSON *list_step(cJSON *line, Trainer *t, bool counted) {
    cJSON *step = cJSON_AddObjectToObject(line, counted ? "counted" : "plain");
    choose_step(t, counted);
    observe_step(t, list_launch, cJSON_AddArrayToObject(step, "launches"));
    return step;
}

// An event before the first launch, and one after each.
typedef struct {
    Gpu *gpu;
    cudaEvent_t *events;
    int count, recorded;
} Timeline;

static void record_event(void *timeline, const Launch *launch) {
    (void)launch;
    Timeline *t = timeline;
    if (t->recorded == t->count) gpu_fail(t->gpu, "timing", "the same step made more launches than before");
    GPU_DO(t->gpu, cudaEventRecord(t->events[t->recorded++], t->gpu->stream));
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void time_launches(cJSON *launches, Trainer *t, double graph_ms, double seconds) {
    Gpu *gpu = as_gpu(t->backend);
    const int count = cJSON_GetArraySize(launches), repeats = seconds > 0 ? REPEATS : 1;
    cudaEvent_t *events = allocate((size_t)count + 1, sizeof(cudaEvent_t));
    double(*ms)[REPEATS] = allocate((size_t)count, sizeof *ms);
    for (int i = 0; i <= count; i++) events[i] = timing_event(gpu);
    for (int repeat = 0; repeat < repeats; repeat++) {
        // The host queues the launches while the GPU is still busy, so that none of them waits for the host.
        for (int ahead = 0; ahead * graph_ms < HEAD_START_MS; ahead++) replay_step(t);
        Timeline timeline = {gpu, events, count + 1, 0};
        record_event(&timeline, NULL);
        observe_step(t, record_event, &timeline);
        for (int i = 0; i < count; i++) ms[i][repeat] = ms_between(gpu, events[i], events[i + 1]);
    }
    cJSON *launch = launches->child;
    for (int i = 0; i < count; i++, launch = launch->next) {
        qsort(ms[i], (size_t)repeats, sizeof **ms, ascending);
        cJSON_AddNumberToObject(launch, "ms", ms[i][repeats / 2]);
    }
    for (int i = 0; i <= count; i++) GPU_DO(gpu, cudaEventDestroy(events[i]));
    free(events);
    free(ms);
}

static void time_step(cJSON *line, Trainer *t, bool counted, double seconds) {
    cJSON *step = list_step(line, t, counted);
    replay_step(t); // the next is the graph
    const double graph_ms = ms_of(as_gpu(t->backend), replay_step, t, seconds / (counted ? 4 : 1));
    cJSON_AddNumberToObject(step, "graph_ms", graph_ms);
    time_launches(json_member(step, "launches"), t, graph_ms, seconds);

    // A skipped step leaves out the update, and would look fast.
    StepRecord record;
    Error error;
    if (t->backend->download(t->backend, &record, &t->model.state.step->record, sizeof record, &error))
        cJSON_AddBoolToObject(step, "skipped", record.skipped);
}

static void list_steps(cJSON *line, Trainer *t, double seconds) {
    (void)seconds;
    list_step(line, t, false);
    list_step(line, t, true);
}

static void time_steps(cJSON *line, Trainer *t, double seconds) {
    time_step(line, t, false, seconds);
    time_step(line, t, true, seconds);
}

int main(int argc, char **argv) {
    char **arguments = argv + (argc > 0);
    const bool timed = !take_flag(arguments, "--untimed");
    return measure_recipes(arguments, timed ? time_steps : list_steps, timed);
}
