/* Usage: write MODEL TOKENIZER PROMPT. Prints the likeliest continuation. */
#include <llama2.h>

#include "../../../librwkv/tests/clients/check.h"

int main(int argc, char **argv) {
    CHECK(argc == 4);
    void *ctx = llama2_init(argv[1], argv[2]);
    CHECK(llama2_generate(ctx, argv[3], 50, 0.0f, 0.9f, 1) == 0);
    for (char *piece; (piece = llama2_get_last(ctx));) fputs(piece, stdout);
    llama2_free(ctx);
    return 0;
}
