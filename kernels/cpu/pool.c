#include "kernels/cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

// Operations follow each other within microseconds, so a thread without work first spins, then offers its
// core to others, and sleeps only when the pool has gone quiet.
enum { SPINS_BEFORE_YIELD = 200, SPINS_BEFORE_SLEEP = 4000, CACHE_LINE = 128 };

typedef struct {
    Pool *pool;
    pthread_t handle;
    int number;
} Worker;

struct Pool {
    // A thread reads the job only while it holds an unfinished task of it, so the job cannot change under it
    // and a sleeping worker delays nobody.
    alignas(CACHE_LINE) _Atomic int64_t unclaimed;
    Task task;
    const void *job;
    int64_t count;
    alignas(CACHE_LINE) _Atomic int64_t unfinished;

    alignas(CACHE_LINE) atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    Worker *workers;
    int started;
};

static void wait_a_moment(int64_t spins) {
    if (spins >= SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool run_one_task(Pool *pool, int thread) {
    int64_t left = atomic_load(&pool->unclaimed);
    while (left > 0) {
        if (atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) {
            pool->task(pool->job, pool->count - left, thread);
            atomic_fetch_sub(&pool->unfinished, 1);
            return true;
        }
    }
    return false;
}

static void sleep_until_needed(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->sleepers, 1);
    while (atomic_load(&pool->unclaimed) == 0 && !atomic_load(&pool->closing))
        pthread_cond_wait(&pool->wake, &pool->mutex);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->mutex);
}

static void wake_sleepers(Pool *pool) {
    if (atomic_load(&pool->sleepers) == 0) return;
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

static void *work(void *argument) {
    const Worker *self = argument;
    int64_t spins = 0;
    while (!atomic_load(&self->pool->closing)) {
        if (run_one_task(self->pool, self->number)) {
            spins = 0;
        } else if (spins < SPINS_BEFORE_SLEEP) {
            wait_a_moment(spins++);
        } else {
            sleep_until_needed(self->pool);
            spins = 0;
        }
    }
    return NULL;
}

Pool *pool_create(int threads) {
    Pool *pool = aligned_alloc(alignof(Pool), sizeof *pool);
    if (!pool) return NULL;
    memset(pool, 0, sizeof *pool);
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pool->workers = calloc((size_t)threads, sizeof *pool->workers);
    while (pool->workers && pool->started < threads - 1) {
        Worker *worker = &pool->workers[pool->started];
        *worker = (Worker){.pool = pool, .number = pool->started + 1};
        if (pthread_create(&worker->handle, NULL, work, worker) != 0) break;
        pool->started++;
    }
    if (pool->started == threads - 1) return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(Pool *pool) {
    atomic_store(&pool->closing, true);
    wake_sleepers(pool);
    for (int i = 0; i < pool->started; i++) pthread_join(pool->workers[i].handle, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    free(pool->workers);
    free(pool);
}

void pool_run(Pool *pool, Task task, const void *job, int64_t count) {
    if (count == 1 || pool->started == 0) {
        for (int64_t i = 0; i < count; i++) task(job, i, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    pool->count = count;
    atomic_store(&pool->unfinished, count);
    atomic_store(&pool->unclaimed, count);
    wake_sleepers(pool);
    while (run_one_task(pool, 0)) continue;
    for (int64_t spins = 0; atomic_load(&pool->unfinished) > 0; spins++) wait_a_moment(spins);
}
