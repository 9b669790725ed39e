// Runs a list of operations on several threads, in one call.
//
// Operations that do not depend on each other form a phase. Each thread owns a contiguous share of a phase's tasks, and
// steals from the others once it is done. A phase ends when its tasks have, so a thread that the system has put aside
// holds up nothing but the task in its hands.
#include <pthread.h>
#include <stdatomic.h>

typedef struct Operation Operation;
struct Operation {
    u64 function;
    u64 arguments;  // an offset into the program's
    u64 weights;  // the address from which its tasks read in order, if that is known
    u64 weight_bytes;
    int tasks;
    int joins;  // the phase of the operation before it
};

// What OpenMP's runtimes export as GOMP_parallel.
typedef void Parallel(void (*work)(void*), void* run, unsigned threads, unsigned flags);

enum { MAX_THREADS = 256, SPINS_BEFORE_STEALING = 32, SPINS_BEFORE_SLEEPING = 8192, PREFETCH_BYTES = 192 << 10 };

typedef struct {
    const Operation* operations;
    const u8* arguments;
    int count, threads;
    atomic_int arrived;
    pthread_mutex_t lock;
    pthread_cond_t progress;
    _Alignas(128) atomic_llong done;  // tasks, of all phases so far
    atomic_int sleepers;
    struct { _Alignas(128) atomic_ullong next; } shares[MAX_THREADS];  // a phase's end, and below it the next task of the share
} Run;

typedef struct { int first, end, tasks; } Phase;
typedef struct { const u8 *next, *end; } Prefetch;

static Phase phase_at(const Run* run, int first) {
    Phase phase = {first, first, 0};
    do phase.tasks += run->operations[phase.end++].tasks;
    while (phase.end < run->count && run->operations[phase.end].joins);
    return phase;
}

static int share_start(const Run* run, Phase phase, int thread) { return ((int64_t)phase.tasks * thread + run->threads - 1) / run->threads; }

// It makes `task` count from that operation's first.
static const Operation* operation_of(const Run* run, Phase phase, int* task) {
    const Operation* operation = run->operations + phase.first;
    for (; *task >= operation->tasks; ++operation) *task -= operation->tasks;
    return operation;
}

// Runs what is left of a thread's share, and returns how many tasks that was.
static int drain(Run* run, Phase phase, int owner) {
    const int start = share_start(run, phase, owner), end = share_start(run, phase, owner + 1);
    atomic_ullong* next = &run->shares[owner].next;
    int count = 0;
    while (start < end) {
        unsigned long long seen = atomic_load_explicit(next, memory_order_relaxed);
        int task = (int)(seen >> 32) == phase.end ? (int)(u32)seen : start;
        if ((int)(seen >> 32) > phase.end || task >= end) break;
        if (!atomic_compare_exchange_weak(next, &seen, (u64)phase.end << 32 | (task + 1))) continue;
        const Operation* operation = operation_of(run, phase, &task);
        ((void (*)(const void*, int))operation->function)(run->arguments + operation->arguments, task);
        ++count;
    }
    return count;
}

static void report(Run* run, int tasks) {
    if (!tasks) return;
    atomic_fetch_add(&run->done, tasks);
    if (!atomic_load(&run->sleepers)) return;
    pthread_mutex_lock(&run->lock);
    pthread_cond_broadcast(&run->progress);
    pthread_mutex_unlock(&run->lock);
}

static void sleep_until(Run* run, long long done) {
    pthread_mutex_lock(&run->lock);
    atomic_fetch_add(&run->sleepers, 1);
    while (atomic_load(&run->done) < done) pthread_cond_wait(&run->progress, &run->lock);
    atomic_fetch_sub(&run->sleepers, 1);
    pthread_mutex_unlock(&run->lock);
}

// The first weights that the thread will read from `*first` on. It moves that to the end of their phase.
static Prefetch next_weights(const Run* run, int* first, int thread) {
    while (*first < run->count) {
        const Phase phase = phase_at(run, *first);
        *first = phase.end;
        int task = share_start(run, phase, thread);
        if (task == share_start(run, phase, thread + 1)) continue;
        const Operation* operation = operation_of(run, phase, &task);
        if (!operation->weights) continue;
        const u64 start = operation->weight_bytes / operation->tasks * task, left = operation->weight_bytes - start;
        const u8* from = (const u8*)operation->weights + start;
        return (Prefetch){from, from + (left < PREFETCH_BYTES ? left : PREFETCH_BYTES)};
    }
    return (Prefetch){};
}

static void work(void* shared) {
    Run* run = shared;
    const int thread = atomic_fetch_add(&run->arrived, 1);
    long long done = 0;
    Prefetch prefetch = {};
    for (int first = 0, prefetch_until = 0; first < run->count;) {
        const Phase phase = phase_at(run, first);
        report(run, drain(run, phase, thread));
        first = phase.end, done += phase.tasks;
        if (prefetch_until <= first) prefetch_until = first, prefetch = next_weights(run, &prefetch_until, thread);
        for (int spins = 0; atomic_load_explicit(&run->done, memory_order_acquire) < done; ++spins) {
            if (spins == SPINS_BEFORE_STEALING)
                for (int i = 1; i < run->threads; ++i) report(run, drain(run, phase, (thread + i) % run->threads));
            else if (spins >= SPINS_BEFORE_SLEEPING) sleep_until(run, done);
            else if (prefetch.next < prefetch.end)  // memory would otherwise be idle
                for (int line = 0; line < 8; ++line, prefetch.next += 64) __builtin_prefetch(prefetch.next, 0, 2);
            else relax();
        }
    }
}

static void* start_thread(void* run) { return work(run), NULL; }

// Without `parallel`, it starts threads for this one call.
__attribute__((visibility("default"))) void run_program(const Operation* operations, int count, const u8* arguments, int threads, Parallel* parallel) {
    Run run;
    run.operations = operations, run.count = count, run.arguments = arguments, run.threads = threads = min(threads, MAX_THREADS);
    atomic_init(&run.arrived, 0), atomic_init(&run.done, 0), atomic_init(&run.sleepers, 0);
    for (int i = 0; i < threads; ++i) atomic_init(&run.shares[i].next, 0);
    pthread_mutex_init(&run.lock, NULL), pthread_cond_init(&run.progress, NULL);
    if (parallel && threads > 1) parallel(work, &run, threads, 0);
    else {
        pthread_attr_t attributes;
        pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, 2 << 20);
        pthread_t others[MAX_THREADS];
        int started = 0;
        while (started < threads - 1 && !pthread_create(others + started, &attributes, start_thread, &run)) ++started;
        work(&run);
        while (started) pthread_join(others[--started], NULL);
        pthread_attr_destroy(&attributes);
    }
    pthread_mutex_destroy(&run.lock), pthread_cond_destroy(&run.progress);
}
