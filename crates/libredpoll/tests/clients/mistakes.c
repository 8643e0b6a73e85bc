/* Every mistake gets an error that names it. Usage: mistakes RWKV_MODEL LLAMA_FOLDER */
#include "common.h"

#define REFUSED(call, words) FAILS(call, INVALID_ARGUMENT, words)
/* The result must be set to NULL as well. */
#define NO_RESULT(call, type, words)   \
    do {                               \
        type *out = (type *)&out;      \
        REFUSED(call, words);          \
        CHECK(out == NULL);            \
    } while (0)

static void null_everywhere(void) {
    int32_t event = -1;
    NO_RESULT(redpoll_model_load(NULL, NULL, &out), redpoll_model, "the name is NULL");
    NO_RESULT(redpoll_model_info(NULL, &out), redpoll_buffer, "the model is NULL");
    NO_RESULT(redpoll_model_tokenizer(NULL, &out), redpoll_tokenizer, "NULL");
    NO_RESULT(redpoll_tokenizer_open(NULL, &out), redpoll_tokenizer, "NULL");
    NO_RESULT(redpoll_tokenizer_encode(NULL, NULL, 0, &out), redpoll_buffer, "NULL");
    NO_RESULT(redpoll_tokenizer_decode(NULL, NULL, 0, &out), redpoll_buffer, "NULL");
    NO_RESULT(redpoll_generate(NULL, NULL, 0, NULL, &out), redpoll_stream, "NULL");
    NO_RESULT(redpoll_chat(NULL, NULL, NULL, &out), redpoll_stream, "NULL");
    NO_RESULT(redpoll_embed(NULL, NULL, NULL, &out), redpoll_stream, "NULL");
    NO_RESULT(redpoll_rerank(NULL, NULL, 0, NULL, NULL, &out), redpoll_stream, "NULL");
    NO_RESULT(redpoll_stream_poll(NULL, &event, &out), redpoll_buffer, "NULL");
    NO_RESULT(redpoll_stream_poll(NULL, NULL, &out), redpoll_buffer, "NULL");
    NO_RESULT(redpoll_stream_conversation(NULL, &out), redpoll_conversation, "NULL");
    NO_RESULT(redpoll_stream_state(NULL, &out), redpoll_state, "NULL");
    NO_RESULT(redpoll_conversation_new(NULL, NULL, &out), redpoll_conversation, "NULL");
    NO_RESULT(redpoll_conversation_reply(NULL, NULL, NULL, &out), redpoll_stream, "NULL");
    NO_RESULT(redpoll_conversation_clone(NULL, &out), redpoll_conversation, "NULL");
    NO_RESULT(redpoll_conversation_messages(NULL, &out), redpoll_buffer, "NULL");
    NO_RESULT(redpoll_conversation_load(NULL, NULL, &out), redpoll_conversation, "NULL");
    NO_RESULT(redpoll_state_new(NULL, NULL, 0, &out), redpoll_state, "NULL");
    NO_RESULT(redpoll_state_generate(NULL, NULL, 0, NULL, &out), redpoll_stream, "NULL");
    NO_RESULT(redpoll_state_export(NULL, &out), redpoll_buffer, "NULL");
    NO_RESULT(redpoll_state_hidden(NULL, &out), redpoll_buffer, "NULL");
    REFUSED(redpoll_convert(NULL, NULL, NULL), "NULL");
    REFUSED(redpoll_conversation_save(NULL, NULL), "NULL");
    REFUSED(redpoll_tokenizer_open("bytes", NULL), "the pointer for the result is NULL");
    CHECK(event == REDPOLL_EVENT_END && !redpoll_error_code(NULL) && !*redpoll_error_message(NULL));
    CHECK(!redpoll_buffer_size(NULL) && !*text_of(NULL));
    redpoll_stream_cancel(NULL);
    redpoll_error_free(NULL);
    redpoll_buffer_free(NULL);
    redpoll_model_free(NULL);
    redpoll_tokenizer_free(NULL);
    redpoll_stream_free(NULL);
    redpoll_conversation_free(NULL);
    redpoll_state_free(NULL);
}

static void bad_files(const char *path, const char *program) {
    redpoll_model *model;
    FAILS(redpoll_model_load("absent.bin", NULL, &model), IO, "absent.bin");
    FAILS(redpoll_model_load(program, NULL, &model), BAD_FILE, "program");
    FAILS(redpoll_model_load("nobody/nothing", NULL, &model), DOWNLOAD, "nobody/nothing");
    REFUSED(redpoll_model_load(path, "{\"thread\": 1}", &model), "unknown name \"thread\"");
    REFUSED(redpoll_model_load(path, "{\"quant\": \"Q9\"}", &model), "Q9");
    REFUSED(redpoll_model_load(path, "{\"lora\": [{}]}", &model), "`path` is missing");
    REFUSED(redpoll_model_load(path, "{\"role_names\": {\"bot\": \"x\"}}", &model), "\"bot\"");
    REFUSED(redpoll_model_load(path, "{\"gpu_layers\": -1}", &model), "`gpu_layers`");
    FAILS(redpoll_model_load(path, "{\"lora\": [{\"path\": \"absent.st\"}]}", &model), IO, "absent.st");
    FAILS(redpoll_model_load(path, "{\"tuned_state\": \"absent.pth\"}", &model), IO, "absent.pth");
    REFUSED(redpoll_convert(path, "out.bin", "{\"threads\": 1}"), "unknown name");
    REFUSED(redpoll_convert(path, path, NULL), "the output is the input");
}

static void bad_arguments(redpoll_model *model) {
    redpoll_stream *stream;
    redpoll_state *state;
    float floats[2] = {0};
    REFUSED(redpoll_generate(model, NULL, 1, NULL, &stream), "the text is NULL");
    REFUSED(redpoll_generate(model, "a", (size_t)-1, NULL, &stream), "impossible size");
    REFUSED(redpoll_generate(model, "a\xff", 2, NULL, &stream), "not UTF-8");
    REFUSED(redpoll_generate(model, NULL, 0, NULL, &stream), "empty");
    REFUSED(redpoll_generate(model, "a", 1, "{", &stream), "the options are not valid JSON");
    REFUSED(redpoll_generate(model, "a", 1, "{\"top_p\": 2}", &stream), "top_p must be from 0 to 1");
    REFUSED(redpoll_generate(model, "a", 1, "{\"a\\u0000\": 2}", &stream), "the names are");
    REFUSED(redpoll_chat(model, NULL, NULL, &stream), "the messages must be a list");
    REFUSED(redpoll_embed(model, "[1]", NULL, &stream), "a list of strings");
    REFUSED(redpoll_embed(model, "[\"a\"]", "{\"pooling\": \"max\"}", &stream), "\"max\"");
    REFUSED(redpoll_state_new(model, floats, 2, &state), "floats, not 2");
    REFUSED(redpoll_state_new(model, floats, 0, &state), "floats, not 0");
}

static void streams_out_of_order(redpoll_model *model) {
    redpoll_stream *stream;
    redpoll_state *blank;
    redpoll_buffer *data;
    int32_t event;
    OK(redpoll_state_new(model, NULL, 0, &blank));
    OK(redpoll_state_generate(blank, "a", 1, NULL, &stream));
    NO_RESULT(redpoll_stream_state(stream, &out), redpoll_state, "has not completed");
    redpoll_stream_cancel(stream);
    data = drain(stream);
    CHECK(strstr(text_of(data), "\"finish_reason\":\"cancelled\""));
    redpoll_buffer_free(data);
    NO_RESULT(redpoll_stream_conversation(stream, &out), redpoll_conversation, "has not completed");
    REFUSED(redpoll_stream_poll(stream, &event, &data), "the stream has ended");
    redpoll_stream_free(stream);
    redpoll_state_free(blank);

    OK(redpoll_embed(model, "[\"a\"]", NULL, &stream));
    redpoll_stream_cancel(stream);
    FAILS(redpoll_stream_poll(stream, &event, &data), CANCELLED, "cancelled");
    REFUSED(redpoll_stream_poll(stream, &event, &data), "the stream has ended");
    redpoll_stream_free(stream);
}

int main(int argc, char **argv) {
    static char long_text[4000];
    redpoll_model *rwkv, *llama;
    redpoll_stream *stream;
    CHECK(argc == 3);
    null_everywhere();
    bad_files(argv[1], argv[0]);
    OK(redpoll_model_load(argv[1], NULL, &rwkv));
    bad_arguments(rwkv);
    streams_out_of_order(rwkv);
    OK(redpoll_model_load(argv[2], NULL, &llama));
    NO_RESULT(redpoll_state_new(llama, NULL, 0, &out), redpoll_state, "only RWKV");
    FAILS(redpoll_generate(llama, long_text, sizeof long_text, NULL, &stream), CONTEXT_FULL, "context");
    redpoll_model_free(rwkv);
    redpoll_model_free(llama);
    return 0;
}
