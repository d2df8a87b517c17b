/* Calls a kernel as nerv_jax/native/calls.py describes it, with threads of its own.
   Reads the steps, the flags, a count, and so many sized buffers; writes the buffers back. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

struct call {
    int64_t steps, flags;
    int (*start)(void *pool, void (*task)(void *), void *data);
    void *pool;
    void *buffers[];
};

void nerv_entry(struct call *call);

static int start(void *pool, void (*task)(void *), void *data) {
    pthread_t thread;
    return pthread_create(&thread, NULL, (void *(*)(void *))task, data) == 0;
}

static int64_t number(void) {
    int64_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(2);
    return value;
}

int main(void) {
    int64_t steps = number(), flags = number(), count = number(), sizes[count];
    struct call *call = malloc(sizeof *call + count * sizeof(void *));
    *call = (struct call){steps, flags, start, NULL};
    for (int n = 0; n < count; n++) {
        call->buffers[n] = malloc(sizes[n] = number());
        if (fread(call->buffers[n], 1, sizes[n], stdin) != sizes[n]) return 2;
    }
    nerv_entry(call);
    for (int n = 0; n < count; n++) fwrite(call->buffers[n], 1, sizes[n], stdout);
    return 0;
}
