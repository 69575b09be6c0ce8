/* A thread pool for jobs of tens of microseconds: workers spin briefly, then sleep. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "kernels.h"

/* Workers spin for long enough to stay awake between two products of one layer. */
static const int64_t SPIN_NANOSECONDS = 300000;

/* The thread whose job the pool is running holds this. Any other caller works alone. */
static pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static int threads = 1;

static void (*current_task)(const void *, int);
static const void *current_job;
static atomic_int unclaimed, unfinished, sleepers;

static int64_t now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static void run_tasks(void) {
  int left = unclaimed;
  while (left > 0) {
    if (!atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) continue;
    /* The job cannot change while a task that was claimed is unfinished. */
    current_task(current_job, left - 1);
    unfinished--;
    left = unclaimed;
  }
}

static void *work(void *unused) {
  for (;;) {
    run_tasks();
    int64_t deadline = now() + SPIN_NANOSECONDS;
    while (unclaimed <= 0 && now() < deadline) sched_yield();
    if (unclaimed > 0) continue;
    pthread_mutex_lock(&sleep_lock);
    sleepers++;
    while (unclaimed <= 0) pthread_cond_wait(&wake, &sleep_lock);
    sleepers--;
    pthread_mutex_unlock(&sleep_lock);
  }
  return unused;
}

void parallel_for(int count, void (*task)(const void *, int), const void *job) {
  if (count == 1 || pthread_mutex_trylock(&owner)) {
    for (int i = 0; i < count; i++) task(job, i);
    return;
  }
  current_task = task;
  current_job = job;
  unfinished = count;
  unclaimed = count;
  if (sleepers) {
    pthread_mutex_lock(&sleep_lock);
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&sleep_lock);
  }
  run_tasks();
  while (unfinished) sched_yield();
  pthread_mutex_unlock(&owner);
}

int pool_size(void) { return threads; }

EXPORT void start_pool(int wanted) {
  pthread_t thread;
  while (threads < wanted && pthread_create(&thread, NULL, work, NULL) == 0) {
    pthread_detach(thread);
    threads++;
  }
}
