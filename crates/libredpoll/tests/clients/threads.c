/* Threads share a model and a state, and one cancels what another polls. Usage: threads MODEL */
#include <pthread.h>

#include "common.h"

static void *complete(void *state) {
    redpoll_stream *stream;
    OK(redpoll_state_generate((redpoll_state *)state, "a", 1, "{\"max_tokens\": 40, \"seed\": 1}", &stream));
    redpoll_buffer *completion = drain(stream);
    redpoll_stream_free(stream);
    return completion;
}

static void *follow(void *stream) {
    return drain((redpoll_stream *)stream);
}

int main(int argc, char **argv) {
    redpoll_model *model;
    redpoll_state *state;
    redpoll_stream *endless;
    pthread_t follower, threads[6];
    void *result;
    CHECK(argc == 2);
    OK(redpoll_model_load(argv[1], "{\"max_batch\": 4}", &model));
    OK(redpoll_state_new(model, NULL, 0, &state));
    redpoll_buffer *alone = (redpoll_buffer *)complete(state);

    OK(redpoll_generate(model, "b", 1, "{\"max_tokens\": 1e15}", &endless));
    CHECK(!pthread_create(&follower, NULL, follow, endless));
    for (int i = 0; i < 6; i++) CHECK(!pthread_create(&threads[i], NULL, complete, state));
    for (int i = 0; i < 6; i++) {
        CHECK(!pthread_join(threads[i], &result) && !strcmp(text_of((redpoll_buffer *)result), text_of(alone)));
        redpoll_buffer_free((redpoll_buffer *)result);
    }
    redpoll_stream_cancel(endless);
    CHECK(!pthread_join(follower, &result) && strstr(text_of((redpoll_buffer *)result), "\"cancelled\""));

    redpoll_buffer_free((redpoll_buffer *)result);
    redpoll_buffer_free(alone);
    redpoll_stream_free(endless);
    redpoll_state_free(state);
    redpoll_model_free(model);
    return 0;
}
