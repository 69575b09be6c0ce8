/* A thread pool for jobs of tens of microseconds.
 *
 * Each thread starts on its own run of tasks, so that it reads memory in order, and then takes from the ends of the
 * others' runs. A job never waits for a thread that has not begun a task, so one that has lost its core to another
 * program holds nobody up.
 */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "common.h"

enum { MAX_THREADS = 256 }; /* start_pool starts no more. */

/* A waiting thread spins, then offers its core to other programs between looks, and at last a worker sleeps. */
static const int64_t SPIN_NANOSECONDS = 10000, AWAKE_NANOSECONDS = 300000;

/* The tasks of one thread's run that nobody has claimed: the first in the low half, and the end in the high half. */
static struct { _Alignas(CACHE_LINE) _Atomic uint64_t tasks; } runs[MAX_THREADS];
static _Alignas(CACHE_LINE) atomic_int unfinished;
static _Alignas(CACHE_LINE) atomic_uint jobs_posted;
static Task *current_task;
static const void *current_job;
static atomic_int threads = 1, sleepers;

/* The thread whose job the pool is running holds this. Any other caller works alone. */
static pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* Let a moment pass in a wait that began at `start`. Returns the time waited. */
static int64_t wait_a_moment(int64_t start) {
  int64_t waited = now() - start;
  if (waited > SPIN_NANOSECONDS) sched_yield();
  return waited;
}

/* Claim the first or the last task of a run. Returns its index, or -1 if there is none. */
static int claim(int run, bool first) {
  uint64_t tasks = runs[run].tasks;
  while ((uint32_t)tasks < tasks >> 32) {
    uint64_t rest = first ? tasks + 1 : tasks - (1ULL << 32);
    if (atomic_compare_exchange_weak(&runs[run].tasks, &tasks, rest)) return first ? (uint32_t)tasks : rest >> 32;
  }
  return -1;
}

static void run_tasks(int thread) {
  int count = threads, done = 0;
  for (int offset = 0; offset < count; offset++) {
    /* The job cannot change while a task that was claimed is counted as unfinished. */
    for (int index; (index = claim((thread + offset) % count, offset == 0)) >= 0; done++)
      current_task(current_job, index, thread);
  }
  if (done) unfinished -= done;
}

static void *work(void *thread) {
  for (unsigned seen = 0;;) {
    for (int64_t start = now(); jobs_posted == seen && wait_a_moment(start) < AWAKE_NANOSECONDS;) continue;
    if (jobs_posted == seen) {
      pthread_mutex_lock(&sleep_lock);
      sleepers++;
      while (jobs_posted == seen) pthread_cond_wait(&wake, &sleep_lock);
      sleepers--;
      pthread_mutex_unlock(&sleep_lock);
    }
    seen = jobs_posted;
    run_tasks((intptr_t)thread);
  }
  return NULL;
}

void parallel_for(int count, Task *task, const void *job) {
  if (count <= 1 || threads == 1 || pthread_mutex_trylock(&owner)) {
    for (int index = 0; index < count; index++) task(job, index, 0);
    return;
  }
  current_task = task;
  current_job = job;
  unfinished = count;
  for (uint64_t run = 0, size = threads; run < size; run++)
    runs[run].tasks = count * run / size | (count * (run + 1) / size) << 32;
  jobs_posted++;
  if (sleepers) {
    pthread_mutex_lock(&sleep_lock);
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&sleep_lock);
  }
  run_tasks(0);
  for (int64_t start = now(); unfinished;) wait_a_moment(start);
  pthread_mutex_unlock(&owner);
}

int pool_size(void) { return threads; }

/* A forked child has none of its parent's workers, so it works alone. */
static void forget_workers(void) { threads = 1; }

/* Call it once, before any job. Returns the number of threads, which is less than `wanted` if the system refuses. */
EXPORT int start_pool(int wanted) {
  pthread_atfork(NULL, NULL, forget_workers);
  pthread_t worker;
  while (threads < MIN(wanted, MAX_THREADS) && !pthread_create(&worker, NULL, work, (void *)(intptr_t)threads)) {
    pthread_detach(worker);
    threads++;
  }
  return threads;
}
