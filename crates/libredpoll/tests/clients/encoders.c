/* Prints a line for each float of some vectors, then of some scores. Usage: encoders EMBEDDER RERANKER QUERY TEXTS */
#include "common.h"

#define TRUNCATE "{\"truncate\": true}"

static void print_floats(redpoll_stream *stream) {
    redpoll_buffer *buffer = drain(stream);
    const float *floats = (const float *)redpoll_buffer_data(buffer);
    for (size_t i = 0; i < redpoll_buffer_size(buffer) / sizeof *floats; i++) printf("%.9g\n", floats[i]);
    redpoll_buffer_free(buffer);
    redpoll_stream_free(stream);
}

int main(int argc, char **argv) {
    redpoll_model *embedder, *reranker;
    redpoll_stream *stream;
    CHECK(argc == 5);
    const char *query = argv[3], *texts = argv[4];
    OK(redpoll_model_load(argv[1], NULL, &embedder));
    OK(redpoll_model_load(argv[2], NULL, &reranker));
    OK(redpoll_embed(embedder, texts, TRUNCATE, &stream));
    print_floats(stream);
    OK(redpoll_rerank(reranker, query, strlen(query), texts, TRUNCATE, &stream));
    print_floats(stream);
    OK(redpoll_rerank(reranker, query, strlen(query), "[]", NULL, &stream));
    print_floats(stream);

    FAILS(redpoll_embed(embedder, texts, NULL, &stream), CONTEXT_FULL, "text 3");
    FAILS(redpoll_rerank(reranker, query, strlen(query), texts, NULL, &stream), CONTEXT_FULL, "document 3");
    FAILS(redpoll_rerank(embedder, "a", 1, texts, NULL, &stream), INVALID_ARGUMENT, "embedding model");
    FAILS(redpoll_rerank(reranker, "a", 1, "\"b\"", NULL, &stream), INVALID_ARGUMENT, "a list of strings");
    FAILS(redpoll_rerank(reranker, "a", 1, texts, "{\"pooling\": \"mean\"}", &stream), INVALID_ARGUMENT, "pooling");
    FAILS(redpoll_generate(reranker, "a", 1, NULL, &stream), INVALID_ARGUMENT, "reranker");
    redpoll_model_free(embedder);
    redpoll_model_free(reranker);
    return 0;
}
