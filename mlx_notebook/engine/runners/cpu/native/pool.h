/* The threads that share a job's tasks. */
#pragma once

/* `thread` is below pool_size(), and no two tasks of a job run at once with the same one. */
typedef void Task(const void *job, int index, int thread);

/* Run the task for each index below `count`, on the pool and the calling thread, and return when all have run. */
void parallel_for(int count, Task *task, const void *job);

/* The number of threads, the caller's included. */
int pool_size(void);
