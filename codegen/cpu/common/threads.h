// Threads and memory.

// The caller's threads. `start` is GOMP_parallel from torch's own OpenMP library, so this file needs no other.
struct Team {
    void (*start)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
    int threads;
};

// Runs `task(index, thread)` for each index below `count`. A thread takes the next one whenever it is free.
template <class Task> void parallel_for(Team team, int count, Task task) {
    struct Job { Task& task; int count, next_index, next_thread; } job = {task, count, 0, 0};
    auto work = [](void* argument) {
        Job& job = *(Job*)argument;
        int thread = __atomic_fetch_add(&job.next_thread, 1, __ATOMIC_RELAXED);
        for (int i; (i = __atomic_fetch_add(&job.next_index, 1, __ATOMIC_RELAXED)) < job.count;) job.task(i, thread);
    };
    if (team.threads > 1 && count > 1) team.start(work, &job, team.threads, 0);
    else work(&job);
}

// An uninitialised array that starts on a cache line. It is null if there is no memory for it.
template <class T> class Buffer {
    void* memory;

public:
    explicit Buffer(size_t count) : memory(__builtin_malloc(count * sizeof(T) + 64)) {}
    Buffer(const Buffer&) = delete;
    ~Buffer() { __builtin_free(memory); }
    operator T*() const { return memory ? (T*)(((uintptr_t)memory | 63) + 1) : nullptr; }
};

enum Status { DONE, OUT_OF_MEMORY };
