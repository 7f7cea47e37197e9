// A block's threads run as fibers. Each thread and each warp runs ahead as far as it can. A thread that reads
// without a barrier then finds the other's data either not yet written, or already overwritten.
#include <boost/context/fiber.hpp>
#include <cstring>
#include <memory>
#include <vector>

#include "test/cuda/simulator/simulator.h"

namespace simulator {

uint3 thread_index, block_index;
dim3 grid_dimensions, block_dimensions;

namespace {

using boost::context::fiber;

constexpr int WARP = 32, MAX_THREADS = 1024;
constexpr int AT_BARRIER = -1, FINISHED = -2; // any other state is the kind of a warp's exchange

struct Copy {
    void *to;
    const void *from;
    size_t bytes;
};

struct Thread {
    fiber self, scheduler;
    int state = FINISHED;
    int exchanges = 0;
    std::vector<Copy> copies;
};

struct Machine {
    Thread threads[MAX_THREADS];
    // There are two sets, because a fast lane makes its next offer before a slow one has read the last.
    Offer offers[2][MAX_THREADS] = {};
    const std::function<void()> *body = nullptr;
    unsigned char *shared = nullptr;
    bool reverse = false;
};

Machine &machine = *new Machine; // it is never destroyed, since that would unwind the fibers

Thread &current() { return machine.threads[thread_index.x]; }

void suspend(int state) {
    Thread &thread = current();
    thread.state = state;
    thread.scheduler = std::move(thread.scheduler).resume();
}

fiber thread_main(fiber &&scheduler) {
    current().scheduler = std::move(scheduler);
    for (;;) {
        (*machine.body)();
        if (!current().copies.empty()) fault("a thread ended with asynchronous copies in flight");
        suspend(FINISHED);
    }
}

int in_order(int i, int count) { return machine.reverse ? count - 1 - i : i; }

// Runs a warp until it reaches a barrier or ends, and returns AT_BARRIER or FINISHED.
int run_warp(int first, int lanes) {
    for (;;) {
        for (int i = 0; i < lanes; i++) {
            thread_index.x = first + in_order(i, lanes);
            Thread &thread = current();
            if (!thread.self) thread.self = fiber(thread_main);
            thread.self = std::move(thread.self).resume();
        }
        const int state = machine.threads[first].state;
        for (int i = 1; i < lanes; i++)
            if (machine.threads[first + i].state != state)
                fault("the lanes of a warp wait for different things");
        if (state < 0) return state;
        if (lanes < WARP) fault("a warp operation in a warp that is not whole");
    }
}

void run_block(int threads) {
    const int warps = (threads + WARP - 1) / WARP;
    for (int i = 0; i < threads; i++) machine.threads[i].exchanges = 0;
    for (int finished = 0; finished < warps;) {
        for (int i = 0; i < warps; i++) {
            const int first = in_order(i, warps) * WARP;
            finished += run_warp(first, std::min(WARP, threads - first)) == FINISHED;
        }
        if (finished > 0 && finished < warps) fault("a barrier that not all warps reach");
    }
}

} // namespace

void run_grid(dim3 grid, dim3 block, int shared_bytes, const std::function<void()> &thread) {
    // The allocation has the exact size, so that AddressSanitizer catches an overrun.
    const auto shared = std::make_unique<unsigned char[]>(shared_bytes);
    machine.body = &thread;
    machine.shared = shared.get();
    machine.reverse = setting("SIMULATED_REVERSE", 0) != 0;
    grid_dimensions = grid;
    block_dimensions = block;
    const int blocks = (int)(grid.x * grid.y);
    for (int i = 0; i < blocks; i++) {
        block_index = {in_order(i, blocks) % grid.x, in_order(i, blocks) / grid.x, 0};
        memset(machine.shared, 0xFF, shared_bytes); // NaN in every format
        run_block((int)block.x);
    }
}

void block_barrier() { suspend(AT_BARRIER); }

const Offer *warp_exchange(int kind, const void *offer, size_t bytes) {
    Offer *set = machine.offers[current().exchanges++ % 2];
    memcpy(&set[thread_index.x], offer, bytes);
    suspend(kind);
    return &set[thread_index.x / WARP * WARP];
}

void *dynamic_shared() { return machine.shared; }

// Until the wait, the target holds neither its old data nor the new.
void start_copy(void *to, const void *from, size_t bytes) {
    if ((uintptr_t)to % bytes != 0 || (uintptr_t)from % bytes != 0) fault("a misaligned asynchronous copy");
    memset(to, 0xFF, bytes);
    current().copies.push_back({to, from, bytes});
}

void finish_copies() {
    for (const Copy &copy : current().copies) {
        if (copy.from)
            memcpy(copy.to, copy.from, copy.bytes);
        else
            memset(copy.to, 0, copy.bytes);
    }
    current().copies.clear();
}

} // namespace simulator
