/* Calls the functions as a client would, and prints each result as a line of JSON. Usage: tour MODEL */
#include "common.h"

#define OPTIONS "{\"max_tokens\": 12, \"seed\": 7, \"temperature\": 1, \"top_p\": 0.9}"
#define QUESTION "[{\"role\": \"user\", \"content\": \"a\\u0000b\"}]"

static void print_json(redpoll_buffer *json) {
    CHECK(strlen(text_of(json)) == redpoll_buffer_size(json));
    puts(text_of(json));
    redpoll_buffer_free(json);
}

/* Token ids, or the bits of floats. */
static void print_words(redpoll_buffer *buffer) {
    const uint32_t *words = (const uint32_t *)redpoll_buffer_data(buffer);
    CHECK((uintptr_t)words % sizeof *words == 0);
    printf("[");
    for (size_t i = 0; i < redpoll_buffer_size(buffer) / sizeof *words; i++)
        printf("%s%lu", i ? "," : "", (unsigned long)words[i]);
    puts("]");
    redpoll_buffer_free(buffer);
}

static void generate(redpoll_model *model) {
    redpoll_stream *raw, *chat, *vectors;
    OK(redpoll_generate(model, "a\0b, and no more", 3, OPTIONS, &raw));
    OK(redpoll_chat(model, QUESTION, OPTIONS, &chat));
    OK(redpoll_embed(model, "[\"one\", \"two\"]", "{\"pooling\": \"last\"}", &vectors));
    print_json(drain(chat));
    print_json(drain(raw));
    print_words(drain(vectors));
    redpoll_stream_free(raw);
    redpoll_stream_free(chat);
    redpoll_stream_free(vectors);
}

static void tokenize(redpoll_model *model) {
    redpoll_tokenizer *own, *world;
    redpoll_buffer *ids, *text;
    OK(redpoll_model_tokenizer(model, &own));
    OK(redpoll_tokenizer_open("world", &world));
    for (size_t size = 0; size <= 8; size++) {
        OK(redpoll_tokenizer_encode(own, "User\0 hi", size, &ids));
        OK(redpoll_tokenizer_decode(own, (const uint32_t *)redpoll_buffer_data(ids), size, &text));
        CHECK(redpoll_buffer_size(text) == size && !memcmp(text_of(text), "User\0 hi", size) && !text_of(text)[size]);
        redpoll_buffer_free(ids);
        redpoll_buffer_free(text);
    }
    OK(redpoll_tokenizer_encode(world, "User: hi", 8, &ids));
    print_words(ids);
    redpoll_tokenizer_free(own);
    redpoll_tokenizer_free(world);
}

static void converse(redpoll_model *model) {
    redpoll_conversation *opening, *replied, *clone, *loaded;
    redpoll_stream *stream;
    redpoll_buffer *messages;
    OK(redpoll_conversation_new(model, "[{\"role\": \"system\", \"content\": \"Be brief.\"}]", &opening));
    OK(redpoll_conversation_reply(opening, QUESTION, OPTIONS, &stream));
    redpoll_buffer_free(drain(stream));
    OK(redpoll_stream_conversation(stream, &replied));
    redpoll_stream_free(stream);
    OK(redpoll_conversation_clone(replied, &clone));
    redpoll_conversation_free(replied);
    OK(redpoll_conversation_save(clone, "chat.state"));
    OK(redpoll_conversation_load(model, "chat.state", &loaded));
    OK(redpoll_conversation_messages(opening, &messages));
    print_json(messages);
    OK(redpoll_conversation_messages(loaded, &messages));
    print_json(messages);
    redpoll_conversation_free(opening);
    redpoll_conversation_free(clone);
    redpoll_conversation_free(loaded);
}

/* Frees the model first: what was made from it goes on working. */
static void keep_a_state(redpoll_model *model) {
    redpoll_state *blank, *imported, *after;
    redpoll_stream *stream;
    redpoll_buffer *floats;
    OK(redpoll_state_new(model, NULL, 0, &blank));
    OK(redpoll_state_export(blank, &floats));
    size_t count = redpoll_buffer_size(floats) / sizeof(float);
    OK(redpoll_state_new(model, (const float *)redpoll_buffer_data(floats), count, &imported));
    redpoll_buffer_free(floats);
    redpoll_model_free(model);
    OK(redpoll_state_generate(imported, "a\0b", 3, OPTIONS, &stream));
    redpoll_state_free(blank);
    redpoll_state_free(imported);
    redpoll_buffer_free(drain(stream));
    OK(redpoll_stream_state(stream, &after));
    redpoll_stream_free(stream);
    OK(redpoll_state_export(after, &floats));
    print_words(floats);
    OK(redpoll_state_hidden(after, &floats));
    print_words(floats);
    redpoll_state_free(after);
}

int main(int argc, char **argv) {
    redpoll_model *model;
    redpoll_buffer *info;
    CHECK(argc == 2 && redpoll_abi_version() == REDPOLL_ABI_VERSION);
    printf("\"%s\"\n", redpoll_version());
    OK(redpoll_convert(argv[1], "small.bin", "{\"quant\": \"Q8_0\"}"));
    OK(redpoll_model_load("small.bin", "{\"threads\": 2, \"role_names\": {\"user\": \"Bob\"}}", &model));
    OK(redpoll_model_info(model, &info));
    print_json(info);
    generate(model);
    tokenize(model);
    converse(model);
    keep_a_state(model);
    return 0;
}
