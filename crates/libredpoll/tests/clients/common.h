/* What the test programs share. */
#include "../../../librwkv/tests/clients/check.h"
#include "redpoll.h"

static inline int fails_with(redpoll_error *error, int32_t code, const char *words) {
    int matches = redpoll_error_code(error) == code && strstr(redpoll_error_message(error), words);
    if (!matches) fprintf(stderr, "error %d: %s\n", (int)redpoll_error_code(error), redpoll_error_message(error));
    redpoll_error_free(error);
    return matches;
}

#define OK(call) CHECK(fails_with(call, 0, ""))
#define FAILS(call, code, words) CHECK(fails_with(call, REDPOLL_ERROR_##code, words))

static inline const char *text_of(const redpoll_buffer *buffer) {
    return (const char *)redpoll_buffer_data(buffer);
}

/* Polls to the end, and returns the last event's data. */
static inline redpoll_buffer *drain(redpoll_stream *stream) {
    for (;;) {
        int32_t event;
        redpoll_buffer *data;
        OK(redpoll_stream_poll(stream, &event, &data));
        CHECK((event == REDPOLL_EVENT_PENDING) == (data == NULL));
        if (event == REDPOLL_EVENT_END) return data;
        redpoll_buffer_free(data);
    }
}
