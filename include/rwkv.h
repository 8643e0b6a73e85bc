/*
 * librwkv: Redpoll's engine behind the C interface of rwkv.cpp. For C99 and C++.
 *
 * Any pointer may be NULL. Where NULL has no stated meaning, a function that can fail does so with
 * RWKV_ERROR_ARGS, a getter returns 0, and the rest do nothing. Paths are UTF-8 on Windows.
 *
 * A context may be used and freed on any thread, and in the child of a fork made between its calls.
 * Its evaluations run one at a time: give each parallel sequence a clone.
 */
#ifndef RWKV_H
#define RWKV_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(RWKV_SHARED)
#define RWKV_API __declspec(dllimport)
#else
#define RWKV_API
#endif

/* The start of a ggmf file. */
#define RWKV_FILE_MAGIC 0x67676d66
#define RWKV_FILE_VERSION_0 100
#define RWKV_FILE_VERSION_1 101
#define RWKV_FILE_VERSION_MIN RWKV_FILE_VERSION_0
#define RWKV_FILE_VERSION_MAX RWKV_FILE_VERSION_1
#define RWKV_FILE_VERSION RWKV_FILE_VERSION_MAX

#ifdef __cplusplus
extern "C" {
#endif

struct rwkv_context;

/* ---- Errors ---- */

/* An error is a category (error & 0xFF00) plus at most one cause (error & 0xFF). */
enum rwkv_error_flags {
    RWKV_ERROR_NONE = 0,

    RWKV_ERROR_ARGS = 0x100,
    RWKV_ERROR_FILE = 0x200,
    RWKV_ERROR_MODEL = 0x300,
    RWKV_ERROR_MODEL_PARAMS = 0x400,
    RWKV_ERROR_GRAPH = 0x500,
    RWKV_ERROR_CTX = 0x600,

    RWKV_ERROR_ALLOC = 1,
    RWKV_ERROR_FILE_OPEN = 2,
    RWKV_ERROR_FILE_STAT = 3,
    RWKV_ERROR_FILE_READ = 4,
    RWKV_ERROR_FILE_WRITE = 5,
    RWKV_ERROR_FILE_MAGIC = 6,
    RWKV_ERROR_FILE_VERSION = 7,
    RWKV_ERROR_DATA_TYPE = 8,
    RWKV_ERROR_UNSUPPORTED = 9,
    RWKV_ERROR_SHAPE = 10,
    RWKV_ERROR_DIMENSION = 11,
    RWKV_ERROR_KEY = 12,
    RWKV_ERROR_DATA = 13,
    RWKV_ERROR_PARAM_MISSING = 14
};

/*
 * Takes the error of the last call that could fail, leaving RWKV_ERROR_NONE. Evaluations leave theirs
 * in their context. Loading, cloning and quantizing leave theirs with the calling thread: pass NULL.
 */
RWKV_API enum rwkv_error_flags rwkv_get_last_error(struct rwkv_context *ctx);

/*
 * Whether each error is also one line on stderr. NULL stands for the process's switch, which starts
 * on. A loaded context starts with the process's setting, and a clone with its parent's.
 */
RWKV_API void rwkv_set_print_errors(struct rwkv_context *ctx, bool print_errors);
RWKV_API bool rwkv_get_print_errors(const struct rwkv_context *ctx);

/* ---- Contexts ---- */

/*
 * Loads an RWKV model from a ggmf, GGUF, .pth or safetensors file, or a Hugging Face folder. Returns
 * NULL on failure. n_threads counts the caller; 0 is one for each physical core.
 *
 * n_gpu_layers may be left out. It is ignored, because programs built without it leave garbage there.
 * Set REDPOLL_GPU_LAYERS to a number or to "all" instead, or call rwkv_gpu_offload_layers.
 */
#ifdef __cplusplus
RWKV_API struct rwkv_context *rwkv_init_from_file(const char *path, uint32_t n_threads,
                                                  uint32_t n_gpu_layers = 0);
#else
RWKV_API struct rwkv_context *rwkv_init_from_file(const char *path, uint32_t n_threads, uint32_t n_gpu_layers);
/* The extra step splits __VA_ARGS__ under MSVC's traditional preprocessor too. */
#define RWKV_APPLY_(macro, arguments) macro arguments
#define RWKV_FIRST_THREE_(a, b, c, ...) (a, b, c)
#define rwkv_init_from_file(...) (rwkv_init_from_file) RWKV_APPLY_(RWKV_FIRST_THREE_, (__VA_ARGS__, 0, 0))
#endif

enum rwkv_init_from_file_option_key {
    /*
     * A format name of rwkv_quantize_model_file. The matrices are quantized as that function would,
     * one at a time while loading. A model that is already quantized stays as it is.
     */
    RWKV_INIT_FROM_FILE_OPTION_TARGET_FORMAT_NAME,
    /* The number of keys. */
    RWKV_INIT_FROM_FILE_OPTION_COUNT
};

struct rwkv_init_from_file_option {
    enum rwkv_init_from_file_option_key key;
    char *value; /* Only read. */
};

/* rwkv_init_from_file with options. NULL is no options, and the last of a repeated key wins. */
RWKV_API struct rwkv_context *rwkv_init_from_file_ex(const char *path, uint32_t n_threads,
                                                     const struct rwkv_init_from_file_option *options,
                                                     size_t option_count);

/* Another context on the same weights, with threads of its own. It may outlive ctx. */
RWKV_API struct rwkv_context *rwkv_clone_context(struct rwkv_context *ctx, uint32_t n_threads);

/*
 * Moves the model's last n_layers to a GPU, for ctx and for clones that are made of it later. More than
 * the model has moves the head too. Layers never move back. With no GPU this returns true, and they stay
 * on the CPU. If they do not fit, it returns false, prints how many would, and leaves ctx as it was.
 */
RWKV_API bool rwkv_gpu_offload_layers(const struct rwkv_context *ctx, uint32_t n_layers);

/* Stops the context's threads and frees it. The weights are freed with their last context. */
RWKV_API void rwkv_free(struct rwkv_context *ctx);

/* ---- Evaluation ---- */

/*
 * Reads a token, which must be below rwkv_get_n_vocab(). On failure it returns false and writes nothing.
 *
 *   state_in    rwkv_get_state_len() floats, or NULL to start a sequence.
 *   state_out   As many floats, or NULL. It may be state_in.
 *   logits_out  rwkv_get_logits_len() floats, or NULL, which saves computing them.
 *
 * A state has rwkv.cpp's layout, so either library continues what the other saved.
 */
RWKV_API bool rwkv_eval(struct rwkv_context *ctx, uint32_t token, const float *state_in, float *state_out,
                        float *logits_out);

/*
 * Reads one or more tokens: the same bits as rwkv_eval on each in turn, but much faster. The logits are
 * those after the last. Memory does not grow with the length. NULL tokens succeeds and writes nothing.
 */
RWKV_API bool rwkv_eval_sequence(struct rwkv_context *ctx, const uint32_t *tokens, size_t sequence_len,
                                 const float *state_in, float *state_out, float *logits_out);

/* The same as rwkv_eval_sequence, which picks its own chunks. chunk_size must not be 0. */
RWKV_API bool rwkv_eval_sequence_in_chunks(struct rwkv_context *ctx, const uint32_t *tokens,
                                           size_t sequence_len, size_t chunk_size, const float *state_in,
                                           float *state_out, float *logits_out);

/* Writes the state that a NULL state_in stands for. It is not all zeros in RWKV-4 or a state-tuned model. */
RWKV_API void rwkv_init_state(const struct rwkv_context *ctx, float *state);

/* ---- The model ---- */

RWKV_API size_t rwkv_get_n_vocab(const struct rwkv_context *ctx);
RWKV_API size_t rwkv_get_n_embed(const struct rwkv_context *ctx);
RWKV_API size_t rwkv_get_n_layer(const struct rwkv_context *ctx);

/* Floats in a state, and in the logits. */
RWKV_API size_t rwkv_get_state_len(const struct rwkv_context *ctx);
RWKV_API size_t rwkv_get_logits_len(const struct rwkv_context *ctx);

/* Their older names. */
RWKV_API uint32_t rwkv_get_state_buffer_element_count(const struct rwkv_context *ctx);
RWKV_API uint32_t rwkv_get_logits_buffer_element_count(const struct rwkv_context *ctx);

/* 4.0, 5.1, 5.2, 6.0 or 7.0. */
RWKV_API uint32_t rwkv_get_arch_version_major(const struct rwkv_context *ctx);
RWKV_API uint32_t rwkv_get_arch_version_minor(const struct rwkv_context *ctx);

/* ---- Tools ---- */

/*
 * Writes an unquantized model as a quantized ggmf file. format_name, in any letter case, is Q4_0, Q4_1,
 * Q5_0, Q5_1 or Q8_0, or else Q4_K, Q5_K or Q6_K if the rows of the matrices are multiples of 256.
 *
 * On failure it returns false, and a file at path_out is as it was. path_out must not be the input.
 */
RWKV_API bool rwkv_quantize_model_file(const char *path_in, const char *path_out, const char *format_name);

/*
 * The CPU's features, the most layers that a context now has on a GPU, and the library's version:
 * "AVX=1 AVX2=1 ... GPU=1 GPU_LAYERS=24 REDPOLL=0.1.0". The text stays valid. Do not free it.
 */
RWKV_API const char *rwkv_get_system_info_string(void);

#ifdef __cplusplus
}
#endif

#endif
