/* Preloaded into every process of a benchmark: counts each write that waits for the disk, and can slow it down. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static long *shared; /* the count, then the microseconds to add */

__attribute__((constructor)) static void attach(void) {
    const char *path = getenv("RESTANTE_BENCH_FSYNCS");
    int file = path ? open(path, O_RDWR) : -1;
    if (file >= 0) {
        shared = mmap(NULL, 2 * sizeof(long), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
    }
}

static void note(void) {
    if (!shared) return;
    __atomic_add_fetch(shared, 1, __ATOMIC_RELAXED);
    if (shared[1]) usleep(shared[1]);
}

int fsync(int file) { note(); return ((int (*)(int))dlsym(RTLD_NEXT, "fsync"))(file); }

int fdatasync(int file) { note(); return ((int (*)(int))dlsym(RTLD_NEXT, "fdatasync"))(file); }

/* LMDB ends a commit with a short write to a descriptor that was opened with O_DSYNC. */
ssize_t pwrite64(int file, const void *data, size_t size, off64_t at) {
    static ssize_t (*next)(int, const void *, size_t, off64_t);
    if (!next) next = dlsym(RTLD_NEXT, "pwrite64");
    if (size > 64 && size < 512 && (fcntl(file, F_GETFL) & O_DSYNC)) note();
    return next(file, data, size, at);
}

ssize_t pwrite(int file, const void *data, size_t size, off_t at) { return pwrite64(file, data, size, at); }
