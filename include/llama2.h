/*
 * libllama2: Redpoll's engine behind the C interface of llama2.c's shared library. For C99 and C++.
 *
 * Strings are UTF-8, and an invalid sequence in the caller's text is read as U+FFFD. A call that fails
 * writes one line to stderr. A NULL context, as after a failed llama2_init, makes every call fail cleanly.
 * A context writes one text at a time, and may be used and freed on any thread.
 */
#ifndef LLAMA2_H
#define LLAMA2_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Loads a llama2.c checkpoint (legacy, version 1 or version 2), or any other model file that Redpoll
 * opens, and its tokenizer.bin, tokenizer.model or tokenizer.json. Returns a context, or NULL.
 */
void *llama2_init(const char *model_path, const char *tokenizer_path);

/* Stops the context's threads and frees it. NULL is ignored. */
void llama2_free(void *ctx);

/*
 * Abandons any unfinished text, and starts one that continues BOS and the prompt. Returns 0, or 1 on
 * failure, such as a prompt longer than the model's context. The work is done in llama2_get_last.
 *
 *   max_tokens   The most new tokens; negative is no limit. BOS, EOS or a full context ends a text too.
 *   temperature  At most 1000. 0 or less takes the likeliest token.
 *   top_p        Applies if it is between 0 and 1, exclusive.
 *   seed         Of llama2.c's random generator, which 0 makes draw 0 every time.
 */
int llama2_generate(void *ctx, const char *prompt, int max_tokens, float temperature, float top_p, int seed);

/*
 * Computes and returns the next piece of the text, without the prompt. NULL means that the text has
 * ended, never that a piece is not ready. A piece is one or more whole characters: bytes that form none
 * are left out, as are zero bytes. It lasts until the context's next llama2_get_last or llama2_free.
 * Do not change or free it.
 */
char *llama2_get_last(void *ctx);

/*
 * Encodes text, with BOS before it and EOS after it if those are not 0. Sets *n_tokens to the number of
 * ids written, which is 0 on failure. `tokens` must have room for the text's characters (code points)
 * plus 3, and nothing is written past that.
 *
 * A character outside the vocabulary takes an id for each of its bytes, so a text such as a lone emoji
 * can need more. It is then CUT SHORT: the first characters + 3 ids are written, EOS is lost with the
 * rest, and a line on stderr says so. llama2_tokenize_n has no such limit; nor has llama2_generate.
 */
void llama2_tokenize(void *ctx, const char *text, int8_t bos, int8_t eos, int *tokens, int *n_tokens);

/*
 * llama2_tokenize into a buffer of `capacity` ids. Returns the number of ids in the whole text, or -1 on
 * failure. If that exceeds the capacity, only the first were written. To measure, pass NULL and 0.
 */
int llama2_tokenize_n(void *ctx, const char *text, int8_t bos, int8_t eos, int *tokens, int capacity);

#ifdef __cplusplus
}
#endif

#endif
