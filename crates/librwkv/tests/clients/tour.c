/* Calls everything in rwkv.h, as C or C++. The argument is an RWKV-4 of 3 layers, 64 wide, with 256 tokens. */
#include <rwkv.h>

#include "check.h"

enum { VOCAB = 256, STATE = 5 * 64 * 3 };

static const uint32_t tokens[] = {7, 200, 31};
static float state[STATE], logits[VOCAB], other_state[STATE], other_logits[VOCAB];

static void describe(struct rwkv_context *ctx) {
    CHECK(rwkv_get_n_vocab(ctx) == VOCAB && rwkv_get_n_embed(ctx) == 64 && rwkv_get_n_layer(ctx) == 3);
    CHECK(rwkv_get_state_len(ctx) == STATE && rwkv_get_state_buffer_element_count(ctx) == STATE);
    CHECK(rwkv_get_logits_len(ctx) == VOCAB && rwkv_get_logits_buffer_element_count(ctx) == VOCAB);
    CHECK(rwkv_get_arch_version_major(ctx) == 4 && rwkv_get_arch_version_minor(ctx) == 0);
    CHECK(rwkv_gpu_offload_layers(ctx, 4) && rwkv_get_last_error(ctx) == RWKV_ERROR_NONE);
    CHECK(strncmp(rwkv_get_system_info_string(), "AVX=", 4) == 0);
}

static void evaluate(struct rwkv_context *ctx) {
    rwkv_init_state(ctx, state);
    CHECK(state[0] == 0.0f && state[STATE - 1] == -1e30f);
    for (int i = 0; i < 3; i++) CHECK(rwkv_eval(ctx, tokens[i], state, state, logits));
    CHECK(rwkv_eval_sequence(ctx, tokens, 3, NULL, other_state, other_logits));
    CHECK(SAME(state, other_state) && SAME(logits, other_logits));

    /* Each output alone, through a state that is not aligned. */
    static float blob[STATE + 1];
    float *misaligned = (float *)((uintptr_t)blob + 1);
    memset(other_logits, 0, sizeof other_logits);
    CHECK(rwkv_eval_sequence_in_chunks(ctx, tokens, 2, 1, NULL, misaligned, NULL));
    CHECK(rwkv_eval(ctx, tokens[2], misaligned, NULL, other_logits) && SAME(logits, other_logits));

    /* Warm-ups, and a negative length. */
    CHECK(rwkv_eval_sequence(ctx, NULL, 1, NULL, state, logits));
    CHECK(rwkv_eval_sequence_in_chunks(ctx, NULL, 100, 8, NULL, state, logits));
    CHECK(!rwkv_eval_sequence(ctx, tokens, (size_t)-1, NULL, state, logits));
    CHECK(SAME(state, other_state) && SAME(logits, other_logits));
}

static void quantize(const char *path) {
    char format[] = "Q5_1";
    struct rwkv_init_from_file_option option = {RWKV_INIT_FROM_FILE_OPTION_TARGET_FORMAT_NAME, format};
    CHECK(rwkv_quantize_model_file(path, "quantized.bin", format));
    struct rwkv_context *from_file = rwkv_init_from_file_ex("quantized.bin", 1, NULL, 5);
    struct rwkv_context *on_load = rwkv_init_from_file_ex(path, 1, &option, 1);
    CHECK(rwkv_eval(from_file, 1, NULL, NULL, logits) && rwkv_eval(on_load, 1, NULL, NULL, other_logits));
    CHECK(SAME(logits, other_logits));
    rwkv_free(from_file);
    rwkv_free(on_load);

    option.value = NULL;
    CHECK(!rwkv_init_from_file_ex(path, 1, &option, 1));
    CHECK(rwkv_get_last_error(NULL) == (RWKV_ERROR_ARGS | RWKV_ERROR_DATA_TYPE));
}

#define REFUSED(call) CHECK(!(call) && rwkv_get_last_error(NULL) == RWKV_ERROR_ARGS)

static void pass_null(struct rwkv_context *ctx, const char *path) {
    REFUSED(rwkv_init_from_file(NULL, 1));
    REFUSED(rwkv_init_from_file_ex(NULL, 1, NULL, 0));
    REFUSED(rwkv_clone_context(NULL, 1));
    REFUSED(rwkv_gpu_offload_layers(NULL, 1));
    REFUSED(rwkv_eval(NULL, 0, state, state, logits));
    REFUSED(rwkv_eval_sequence(NULL, tokens, 3, NULL, NULL, NULL));
    REFUSED(rwkv_eval_sequence_in_chunks(NULL, NULL, 3, 1, NULL, NULL, NULL));
    REFUSED(rwkv_quantize_model_file(NULL, "out.bin", "Q4_0"));
    REFUSED(rwkv_quantize_model_file(path, NULL, "Q4_0"));
    REFUSED(rwkv_quantize_model_file(path, "out.bin", NULL));
    CHECK(!rwkv_get_n_vocab(NULL) && !rwkv_get_n_embed(NULL) && !rwkv_get_n_layer(NULL));
    CHECK(!rwkv_get_state_len(NULL) && !rwkv_get_state_buffer_element_count(NULL));
    CHECK(!rwkv_get_logits_len(NULL) && !rwkv_get_logits_buffer_element_count(NULL));
    CHECK(!rwkv_get_arch_version_major(NULL) && !rwkv_get_arch_version_minor(NULL));
    CHECK(rwkv_eval(ctx, 0, NULL, NULL, NULL));
    rwkv_init_state(NULL, state);
    rwkv_init_state(ctx, NULL);
    rwkv_free(NULL);
}

/* Prints two errors, and leaves the process's switch off. */
static void report_errors(const char *path) {
    CHECK(rwkv_get_print_errors(NULL) && !rwkv_init_from_file("absent.bin", 1));
    CHECK(rwkv_get_last_error(NULL) == (RWKV_ERROR_FILE | RWKV_ERROR_FILE_OPEN));
    CHECK(rwkv_get_last_error(NULL) == RWKV_ERROR_NONE);

    struct rwkv_context *loud = rwkv_init_from_file(path, 1);
    rwkv_set_print_errors(NULL, false);
    struct rwkv_context *clone = rwkv_clone_context(loud, 1);
    CHECK(rwkv_get_print_errors(loud) && rwkv_get_print_errors(clone) && !rwkv_get_print_errors(NULL));
    rwkv_set_print_errors(clone, false);

    CHECK(!rwkv_eval(loud, VOCAB, NULL, NULL, NULL) && !rwkv_eval(clone, VOCAB + 1, NULL, NULL, NULL));
    CHECK(rwkv_get_last_error(NULL) == RWKV_ERROR_NONE && rwkv_get_last_error(loud) == RWKV_ERROR_ARGS);
    CHECK(rwkv_eval(clone, 0, NULL, NULL, NULL) && rwkv_get_last_error(clone) == RWKV_ERROR_NONE);
    rwkv_free(loud);
    rwkv_free(clone);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    report_errors(argv[1]);
    struct rwkv_context *(*init)(const char *, uint32_t, uint32_t) = rwkv_init_from_file;
    struct rwkv_context *contexts[] = {rwkv_init_from_file(argv[1], 0), rwkv_init_from_file(argv[1], 3, 99),
                                       init(argv[1], 1, 0)};
    for (int i = 0; i < 3; i++) {
        describe(contexts[i]);
        evaluate(contexts[i]);
        pass_null(contexts[i], argv[1]);
        rwkv_free(contexts[i]);
    }
    quantize(argv[1]);
    return 0;
}
