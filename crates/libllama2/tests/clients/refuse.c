/* Usage: refuse [MODEL TOKENIZER]... Fails if any pair loads. */
#include <llama2.h>

#include "../../../librwkv/tests/clients/check.h"

int main(int argc, char **argv) {
    for (int i = 1; i + 1 < argc; i += 2) {
        void *ctx = llama2_init(argv[i], argv[i + 1]);
        if (ctx) fprintf(stderr, "%s and %s were loaded\n", argv[i], argv[i + 1]);
        CHECK(!ctx);
    }
    return 0;
}
