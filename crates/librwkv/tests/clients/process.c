/* Usage: process CASE MODEL. Threads, forks and memory on Linux, with a model of 256 tokens. */
#define _DEFAULT_SOURCE
#include <pthread.h>
#include <rwkv.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { VOCAB = 256, PROMPT = 300, LONG_PROMPT = 50000, CLONES = 4 };

static uint32_t tokens[LONG_PROMPT];
static float expected[VOCAB];

/* The number on the line of /proc/self/status that starts with `key`. Sizes are in KiB. */
static long status(const char *key) {
    FILE *file = fopen("/proc/self/status", "r");
    char line[256];
    do CHECK(file && fgets(line, sizeof line, file));
    while (strncmp(line, key, strlen(key)) != 0);
    fclose(file);
    return atol(line + strlen(key));
}

static void read_prompt(struct rwkv_context *ctx) {
    float logits[VOCAB];
    CHECK(rwkv_eval_sequence(ctx, tokens, PROMPT, NULL, NULL, logits) && SAME(logits, expected));
}

static void *use_and_free(void *ctx) {
    CHECK(rwkv_get_last_error(NULL) == RWKV_ERROR_NONE);
    for (int i = 0; i < 5; i++) read_prompt(ctx);
    rwkv_free(ctx);
    return NULL;
}

static void clones(struct rwkv_context *parent) {
    pthread_t threads[CLONES];
    struct rwkv_context *contexts[CLONES];
    for (int i = 0; i < CLONES; i++) contexts[i] = rwkv_clone_context(i ? contexts[i - 1] : parent, i);
    /* An error that is this thread's alone. */
    CHECK(!rwkv_clone_context(NULL, 1));
    for (int i = 0; i < CLONES; i++) CHECK(pthread_create(&threads[i], NULL, use_and_free, contexts[i]) == 0);
    rwkv_free(parent);
    for (int i = 0; i < CLONES; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    CHECK(rwkv_get_last_error(NULL) == RWKV_ERROR_ARGS);
}

static void cycles(const char *path) {
    long settled = 0;
    for (int i = 0; i < 200; i++) {
        struct rwkv_context *parent = rwkv_init_from_file(path, 2), *clone = rwkv_clone_context(parent, 2);
        rwkv_free(parent);
        CHECK(rwkv_eval_sequence(clone, tokens, 8, NULL, NULL, expected));
        rwkv_free(clone);
        if (i == 20) settled = status("VmRSS:");
    }
    /* The weights alone would add 100 MB. */
    CHECK(status("VmRSS:") < settled + 8192);
    /* Linux may count a thread for a moment after it was joined. The alarm ends a real leak. */
    while (status("Threads:") != 1) usleep(1000);
}

static void forks(struct rwkv_context *ctx) {
    struct rwkv_context *unused = rwkv_clone_context(ctx, 2);
    for (int i = 0; i < 5; i++) {
        pid_t child = fork();
        if (child == 0) {
            alarm(60);
            rwkv_free(unused);
            use_and_free(rwkv_clone_context(ctx, 2));
            use_and_free(ctx);
            _exit(0);
        }
        int outcome = -1;
        CHECK(waitpid(child, &outcome, 0) == child && outcome == 0);
        read_prompt(ctx);
    }
}

static void long_prompt(struct rwkv_context *ctx) {
    struct rlimit cap = {(rlim_t)4 << 30, (rlim_t)4 << 30};
    CHECK(setrlimit(RLIMIT_AS, &cap) == 0);
    long before = status("VmHWM:");
    float whole[VOCAB], parts[VOCAB], *state = malloc(rwkv_get_state_len(ctx) * sizeof(float));
    CHECK(rwkv_eval_sequence(ctx, tokens, LONG_PROMPT, NULL, NULL, whole));
    CHECK(rwkv_eval_sequence_in_chunks(ctx, tokens, LONG_PROMPT - 1, LONG_PROMPT, NULL, state, NULL));
    CHECK(rwkv_eval(ctx, tokens[LONG_PROMPT - 1], state, NULL, parts) && SAME(whole, parts));
    /* One row of the hidden state for each token would add 12 MB. */
    CHECK(status("VmHWM:") < before + 4096);
    free(state);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    alarm(120);
    for (int i = 0; i < LONG_PROMPT; i++) tokens[i] = (uint32_t)i * 2654435761u >> 24;
    if (strcmp(argv[1], "cycles") == 0) {
        cycles(argv[2]);
        return 0;
    }
    struct rwkv_context *ctx = rwkv_init_from_file(argv[2], 2);
    CHECK(rwkv_eval_sequence(ctx, tokens, PROMPT, NULL, NULL, expected));
    if (strcmp(argv[1], "clones") == 0) {
        clones(ctx);
    } else if (strcmp(argv[1], "fork") == 0) {
        forks(ctx);
    } else {
        CHECK(strcmp(argv[1], "long") == 0);
        long_prompt(ctx);
    }
    return 0;
}
