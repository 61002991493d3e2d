// The threads. Jobs are served in the order in which they came, and urgent ones before the others.

enum { KEPT_BYTES = 20 << 20 };  // a larger scratch buffer is freed after its task

struct Job {
    bool (*task)(const void *arguments, i64 number, struct Scratch *scratch);
    const void *arguments;
    i64 count, urgent;
    i64 threads;  // no task of it starts while this many threads are at work, on any job
    i64 taken, running, failed;
    struct Job *next;
};

static struct Pool {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct Job *jobs;
    struct Scratch *idle;
    i64 threads, running, ended;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

// A child has none of the threads, and one of them may have held the lock.
static void after_fork(void) { pool = (struct Pool){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}; }
__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, after_fork); }

static i64 now_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static bool has_tasks(const struct Job *job) { return job->taken < job->count && !job->failed; }

static struct Job *next_job(void) {
    struct Job *job = pool.jobs;
    while (job && !has_tasks(job)) job = job->next;
    return job && pool.running < job->threads ? job : NULL;
}

static void trim(struct Buffer *buffer) {
    if (buffer->nbytes > KEPT_BYTES) free(buffer->memory), *buffer = (struct Buffer){0};
}

// The caller holds the lock, which is released meanwhile.
static void run_task(struct Job *job) {
    const i64 number = job->taken++;
    struct Scratch *scratch = pool.idle ? pool.idle : calloc(1, sizeof *scratch);
    if (!scratch) { job->failed = true; return; }
    pool.idle = scratch->next;
    ++job->running, ++pool.running;
    pthread_mutex_unlock(&pool.lock);

    const bool done = job->task(job->arguments, number, scratch);
    trim(&scratch->fetched), trim(&scratch->decoded), trim(&scratch->unshuffled), trim(&scratch->tiff);

    pthread_mutex_lock(&pool.lock);
    scratch->next = pool.idle, pool.idle = scratch;
    --job->running, --pool.running, ++pool.ended;
    job->failed |= !done;
    if (pool.jobs && (pool.jobs != job || !has_tasks(job))) pthread_cond_broadcast(&pool.changed);
}

static void *serve(void *unused) {
    pthread_setname_np(pthread_self(), "gpuload-core");
    pthread_mutex_lock(&pool.lock);
    for (struct Job *job;;)
        if ((job = next_job())) run_task(job);
        else pthread_cond_wait(&pool.changed, &pool.lock);
    return unused;
}

// Signals stay with Python's threads. If no more threads can start, those that there are do the work.
static void start_threads(i64 count) {
    if (pool.threads >= count) return;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.threads < count && !pthread_create(&thread, NULL, serve, NULL); ++pool.threads)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static struct Job **place_of(const struct Job *job) {
    struct Job **at = &pool.jobs;
    while (*at && *at != job) at = &(*at)->next;
    return at;
}

// Queue a job, and work on it for about `ms`. Returns whether it has ended. `finish` must follow.
bool advance(struct Job *job, i64 threads, i64 ms) {
    const i64 due = now_ns(CLOCK_REALTIME) + ms * 1000000;
    const struct timespec deadline = {due / 1000000000, due % 1000000000};
    pthread_mutex_lock(&pool.lock);
    if (!*place_of(job)) {
        struct Job **at = &pool.jobs;
        while (*at && (*at)->urgent >= job->urgent) at = &(*at)->next;
        job->next = *at, *at = job;
    }
    job->threads = threads;
    start_threads(least(threads, job->count) - 1);
    if (job->count > 1) pthread_cond_broadcast(&pool.changed);
    const i64 ended = pool.ended;
    while ((has_tasks(job) || job->running) && now_ns(CLOCK_REALTIME) < due) {
        if (next_job() == job || (job->urgent && !job->running)) run_task(job);
        else pthread_cond_timedwait(&pool.changed, &pool.lock, &deadline);
    }
    // Threads that hang on one file system must not hold up reads of another.
    if (pool.ended == ended && !job->running)
        while (has_tasks(job) && next_job() != job && now_ns(CLOCK_REALTIME) < due + 4 * ms * 1000000) run_task(job);
    const bool over = !has_tasks(job) && !job->running;
    pthread_mutex_unlock(&pool.lock);
    return over;
}

// Start no more of its tasks, and wait for those that run. After this, nothing touches its memory.
void finish(struct Job *job) {
    pthread_mutex_lock(&pool.lock);
    job->count = job->taken;
    while (job->running) pthread_cond_wait(&pool.changed, &pool.lock);
    if (*place_of(job)) *place_of(job) = job->next;
    if (pool.jobs) pthread_cond_broadcast(&pool.changed);
    pthread_mutex_unlock(&pool.lock);
}
