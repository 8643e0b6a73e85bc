/* Usage: unload LIBRARY MODEL. Closes the library after one free, as the Go binding does. */
#include <dlfcn.h>
#include <pthread.h>
#include <rwkv.h>
#include <unistd.h>

#include "check.h"

#define FIND(name) CHECK(*(void **)&name = dlsym(library, "rwkv_" #name))

static bool keeps_clone;

static void *use_and_close(void *arguments) {
    char **argv = arguments;
    struct rwkv_context *(*init_from_file)(const char *, uint32_t);
    struct rwkv_context *(*clone_context)(struct rwkv_context *, uint32_t);
    bool (*eval_sequence)(struct rwkv_context *, const uint32_t *, size_t, const float *, float *, float *);
    void (*free)(struct rwkv_context *);
    void *library = dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL);
    CHECK(library);
    FIND(init_from_file);
    FIND(clone_context);
    FIND(eval_sequence);
    FIND(free);

    static const uint32_t tokens[64];
    struct rwkv_context *parent = init_from_file(argv[2], 2), *clone = clone_context(parent, 3);
    CHECK(eval_sequence(parent, tokens, 64, NULL, NULL, NULL));
    free(parent);
    CHECK(eval_sequence(clone, tokens, 64, NULL, NULL, NULL));
    /* A clone that is kept has threads that are still looking for work. */
    if (!keeps_clone) free(clone);
    CHECK(dlclose(library) == 0);
    return NULL;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    for (int i = 0; i < 10; i++) {
        keeps_clone = i >= 5;
        /* On a thread, whose end runs any destructors that the library has left with it. */
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, use_and_close, argv) == 0 && pthread_join(thread, NULL) == 0);
        usleep(5000);
        /*
         * Whether a stray thread meets unmapped code is luck, so check that the code stays mapped. Twice,
         * because glibc puts off an unloading that destructors were holding up until the next dlclose.
         */
        for (int round = 0; round < 2; round++) {
            void *library = dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD);
            CHECK(library && dlclose(library) == 0);
        }
    }
    return 0;
}
