// How threads share a list of calls, so that none waits for another that is off its core.
//
// Every thread goes through all the calls. Work lies in phases, whose tasks go to whichever threads
// ask first, and a phase is over once its tasks are done, not once all threads have come. So a late
// thread passes through phases that are long over. It may read nothing there but the calls and the
// step: how many tasks a phase has must not depend on any value that is computed.
#pragma once

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "vector.h"

#define MOST_PHASES 3       // of one call
#define TASK_VALUES 8192    // fewer are not worth a task, unless many threads would wait for it
#define SPIN_NS 20000       // a thread waits this long on its core
#define YIELD_NS 300000     // and then so long while letting others have it, and then sleeps

typedef struct {
    _Atomic int32_t claimed, done;
} Phase;

typedef struct {
    int64_t threads, number;  // that the work is cut for, and which one this is
    Phase *phase;
    _Atomic int32_t *sleepers;
    int32_t tasks, finished;  // the phase's, and those that this thread did
    int64_t *times;           // NULL, or where to note when each task begins, and -1 for a new phase
} Worker;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

static void end_phase(Worker *w) {
    _Atomic int32_t *done = &w->phase++->done;
    if (w->finished && atomic_fetch_add(done, w->finished) + w->finished == w->tasks && *w->sleepers)
        syscall(SYS_futex, done, FUTEX_WAKE_PRIVATE, INT_MAX);
    int64_t began = 0;
    for (int32_t seen, turn = 1; (seen = *done) < w->tasks; turn++) {
        spin_once();
        if (turn % 32) continue;
        int64_t now = now_ns(), waited = now - (began = began ? began : now);
        if (waited > YIELD_NS) {  // an idle core draws the thread that holds the task
            ++*w->sleepers;
            syscall(SYS_futex, done, FUTEX_WAIT_PRIVATE, seen, NULL);
            --*w->sleepers;
        } else if (waited > SPIN_NS) {
            sched_yield();
        }
    }
}

// Another task of the phase, or -1 once all are done.
static __attribute__((noinline)) int64_t next_task(Worker *w) {
    if (w->times) *w->times++ = now_ns();
    int32_t task = w->phase->claimed;
    if (task < w->tasks && (task = w->phase->claimed++) < w->tasks) return w->finished++, task;
    if (w->times) *w->times++ = -1;
    end_phase(w);
    return -1;
}

#define EACH_TASK(w, task, count) \
    for (int64_t task = (w->tasks = (count), w->finished = 0); (task = next_task(w)) >= 0;)

// A phase that goes through `count` things, which hold so many values in all, in equal stretches.
#define EACH_OF(w, i, count, values)                                                                     \
    EACH_TASK(w, cut, MAX(1, MIN(MIN(count, (values) * (1 + w->threads / 8) / TASK_VALUES), 2 * w->threads))) \
    for (int64_t i = (count) * cut / w->tasks, end = (count) * (cut + 1) / w->tasks; i < end; i++)

// Tasks for a line of `count` things come in rounds, each of which takes three quarters of what is
// left. So threads read long stretches, and still end together.
INLINE int64_t tapering_tasks(const Worker *w, int64_t count) {
    int64_t rounds = 1;
    while (w->threads > 1 && count >> 2 * rounds >= w->threads) rounds++;
    return rounds * w->threads;
}

INLINE int64_t tapering_start(const Worker *w, int64_t count, int64_t task) {
    int64_t round = task / w->threads, rounds = w->tasks / w->threads;
    int64_t left = round < rounds ? count >> 2 * round : 0, later = round + 1 < rounds ? left >> 2 : 0;
    return count - left + (left - later) * (task % w->threads) / w->threads;
}
