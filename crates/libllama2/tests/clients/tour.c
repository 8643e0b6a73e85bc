/* Calls everything in llama2.h, as C or C++. The argument is a model that recites: see programs.rs. */
#define _POSIX_C_SOURCE 200809L
#include <llama2.h>
#include <math.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../../../librwkv/tests/clients/check.h"

enum { CONTEXT = 128, UNTOUCHED = -7 };

#define E_ACUTE "\xc3\xa9"
#define SWAN "\xf0\x9f\xa6\xa2"

/* The remaining pieces, each followed by a bar. */
static const char *rest(void *ctx) {
    static char text[1024];
    text[0] = 0;
    for (char *piece; (piece = llama2_get_last(ctx));) strcat(strcat(text, piece), "|");
    CHECK(!llama2_get_last(ctx));
    return text;
}

static const char *greedy(void *ctx, const char *prompt, int max_tokens) {
    CHECK(llama2_generate(ctx, prompt, max_tokens, 0.0f, 0.9f, 1) == 0);
    return rest(ctx);
}

#define IS(text, expected) CHECK(strcmp(text, expected) == 0)

static void generate(void *ctx) {
    IS(rest(ctx), "");
    IS(greedy(ctx, "a", 50), " b|" E_ACUTE "|c|");
    IS(greedy(ctx, "a", 0), "");
    IS(greedy(ctx, "a", 1), " b|");
    IS(greedy(ctx, "a", 2), " b|");
    /* The half of a character that ended that text is forgotten, so the other half is stray here. */
    IS(greedy(ctx, "y", 50), "c|");
    IS(greedy(ctx, "", 2), "a| b|");
    IS(greedy(ctx, "d", 50), "");
    IS(greedy(ctx, "\xff" "x", 2), "x|x|");
    CHECK(llama2_generate(ctx, "a", 1, -1.0f, 7.0f, -5) == 0);
    IS(rest(ctx), " b|");

    /* BOS and a space come before the prompt, and the last token needs no place in the context. */
    CHECK(strlen(greedy(ctx, "x", -1)) == 2 * (CONTEXT - 2));
    char prompt[CONTEXT] = {0};
    memset(prompt, 'x', CONTEXT - 2);
    IS(greedy(ctx, prompt, 50), "x|");
    prompt[CONTEXT - 2] = 'x';
    CHECK(llama2_generate(ctx, prompt, 1, 0.0f, 0.9f, 1) == 1);
}

static void abandon(void *ctx) {
    for (int pieces = 0; pieces < 3; pieces++) {
        CHECK(llama2_generate(ctx, "a", 50, 0.0f, 0.9f, 1) == 0);
        for (int i = 0; i < pieces; i++) CHECK(llama2_get_last(ctx));
        IS(greedy(ctx, "x", 3), "x|x|x|");
    }
    /* A failed start ends the old text too. */
    CHECK(llama2_generate(ctx, "x", 50, 0.0f, 0.9f, 1) == 0 && llama2_get_last(ctx));
    CHECK(llama2_generate(ctx, "x", 50, NAN, 0.9f, 1) == 1 && !llama2_get_last(ctx));
}

static void continue_in_a_fork(void *ctx) {
    CHECK(llama2_generate(ctx, "x", 3, 0.0f, 0.9f, 1) == 0 && llama2_get_last(ctx));
    pid_t child = fork();
    alarm(60);
    IS(rest(ctx), "x|x|");
    if (child == 0) {
        llama2_free(ctx);
        _exit(0);
    }
    int outcome = -1;
    CHECK(waitpid(child, &outcome, 0) == child && outcome == 0);
}

static void tokenize(void *ctx) {
    const int swan[] = {1, 259, 0xf0 + 3, 0x9f + 3, 0xa6 + 3, 0xa2 + 3, 2}, a_c[] = {1, 261, 263, 2};
    int tokens[8], count;
    for (int i = 0; i < 8; i++) tokens[i] = UNTOUCHED;

    llama2_tokenize(ctx, SWAN, 1, 1, tokens, &count);
    CHECK(count == 4 && memcmp(tokens, swan, 4 * sizeof(int)) == 0 && tokens[4] == UNTOUCHED);
    CHECK(llama2_tokenize_n(ctx, SWAN, 1, 1, NULL, 0) == 7);
    CHECK(llama2_tokenize_n(ctx, SWAN, 1, 1, tokens, 6) == 7 && tokens[5] == swan[5] && tokens[6] == UNTOUCHED);
    CHECK(llama2_tokenize_n(ctx, SWAN, 1, 1, tokens, 8) == 7 && SAME(swan, tokens) && tokens[7] == UNTOUCHED);

    llama2_tokenize(ctx, "ac", 1, 1, tokens, &count);
    CHECK(count == 4 && SAME(a_c, tokens));
    llama2_tokenize(ctx, "ac", 0, 0, tokens, &count);
    CHECK(count == 2 && tokens[0] == 261);
    llama2_tokenize(ctx, "", 0, 0, tokens, &count);
    CHECK(count == 0);
}

static void pass_null(void *ctx, const char *model) {
    CHECK(!llama2_init(NULL, "tokenizer.bin") && !llama2_init(model, NULL));
    CHECK(!llama2_init("absent.bin", "tokenizer.bin") && !llama2_init(model, "absent.bin"));
    CHECK(llama2_generate(NULL, "a", 1, 0.0f, 0.9f, 1) == 1 && llama2_generate(ctx, NULL, 1, 0.0f, 0.9f, 1) == 1);
    CHECK(!llama2_get_last(NULL));
    int tokens[4], counts[] = {UNTOUCHED, UNTOUCHED, UNTOUCHED};
    llama2_tokenize(NULL, "a", 1, 1, tokens, &counts[0]);
    llama2_tokenize(ctx, NULL, 1, 1, tokens, &counts[1]);
    llama2_tokenize(ctx, "a", 1, 1, NULL, &counts[2]);
    llama2_tokenize(ctx, "a", 1, 1, tokens, NULL);
    CHECK(counts[0] == 0 && counts[1] == 0 && counts[2] == 0);
    CHECK(llama2_tokenize_n(NULL, "a", 1, 1, tokens, 4) == -1 && llama2_tokenize_n(ctx, NULL, 1, 1, tokens, 4) == -1);
    CHECK(llama2_tokenize_n(ctx, "a", 1, 1, NULL, 4) == -1 && llama2_tokenize_n(ctx, "a", 1, 1, tokens, -1) == -1);
    llama2_free(NULL);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    void *ctx = llama2_init(argv[1], "tokenizer.bin");
    generate(ctx);
    abandon(ctx);
    continue_in_a_fork(ctx);
    tokenize(ctx);
    pass_null(ctx, argv[1]);
    CHECK(llama2_generate(ctx, "x", 50, 0.0f, 0.9f, 1) == 0 && llama2_get_last(ctx));
    llama2_free(ctx);
    return 0;
}
