/* Usage: offload MODEL LAYERS, where REDPOLL_GPU_LAYERS puts LAYERS on the GPU. It deletes MODEL. */
#include <math.h>

#include "check.h"
#include "rwkv.h"

enum { VOCAB = 256 };

static void expect_gpu_layers(int layers) {
    char text[40];
    snprintf(text, sizeof text, " GPU=%d GPU_LAYERS=%d ", layers > 0, layers);
    CHECK(strstr(rwkv_get_system_info_string(), text) != NULL);
}

/* One context reads a prompt, and the other goes on from its flat state. */
static void evaluate(struct rwkv_context *first, struct rwkv_context *second, float *logits) {
    const uint32_t prompt[] = {1, 2, 3, 4, 5};
    float *state = malloc(rwkv_get_state_len(first) * sizeof *state);
    CHECK(rwkv_eval_sequence(first, prompt, 5, NULL, state, NULL));
    CHECK(rwkv_eval(second, 6, state, state, NULL) && rwkv_eval(first, 7, state, state, logits));
    free(state);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    const int at_first = atoi(argv[2]);
    struct rwkv_context *context = rwkv_init_from_file(argv[1], 1, 0xdeadbeef);
    CHECK(context != NULL && remove(argv[1]) == 0);
    expect_gpu_layers(at_first);

    struct rwkv_context *earlier = rwkv_clone_context(context, 1);
    float expected[VOCAB], logits[VOCAB];
    evaluate(earlier, earlier, expected);
    for (int layers = 2; layers <= 4; layers++) {
        CHECK(rwkv_gpu_offload_layers(context, (uint32_t)layers));
        expect_gpu_layers(layers < 3 ? layers : 3);
        evaluate(context, earlier, logits);
        for (int token = 0; token < VOCAB; token++) CHECK(fabsf(logits[token] - expected[token]) < 1e-3f);
    }
    evaluate(earlier, earlier, logits);
    CHECK(memcmp(logits, expected, sizeof logits) == 0);

    struct rwkv_context *later = rwkv_clone_context(context, 1);
    rwkv_free(context);
    expect_gpu_layers(3);
    rwkv_free(later);
    expect_gpu_layers(at_first);
    rwkv_free(earlier);
    expect_gpu_layers(0);
    return 0;
}
