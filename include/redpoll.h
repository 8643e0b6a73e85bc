/*
 * libredpoll_c: Redpoll's text-level interface, for C99, C++ and any language that can call C.
 * docs/c.md has examples and the fields of every JSON object, and docs/options.md lists the options.
 *
 * Errors    A function that can fail returns a redpoll_error, which the caller frees, or NULL on
 *           success. Its last argument gets a new object, which the caller frees, or NULL on failure.
 * Text      Text is UTF-8. With a size it may hold zero bytes; otherwise it ends at the first.
 *           Paths are any bytes on Unix, and UTF-8 on Windows. Nothing keeps a caller's memory.
 * Options   Options are a JSON object, or NULL for none. An unknown name is an error.
 * NULL      Any pointer may be NULL. Where that has no stated meaning, a function that can fail does so
 *           with REDPOLL_ERROR_INVALID_ARGUMENT, a getter returns 0 or "", and the rest do nothing.
 *           NULL with a size of 0 is empty.
 * Threads   Any object may be used by many threads at once, and freed by any thread once no call is
 *           using it. Only streams ever change. Nothing is kept for each thread.
 * Lifetime  Objects may be freed in any order. Weights stay until all that came from them is freed.
 */
#ifndef REDPOLL_H
#define REDPOLL_H

#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32)
#define REDPOLL_API __declspec(dllimport)
#else
#define REDPOLL_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct redpoll_error redpoll_error;
typedef struct redpoll_buffer redpoll_buffer;
typedef struct redpoll_model redpoll_model;
typedef struct redpoll_tokenizer redpoll_tokenizer;
typedef struct redpoll_stream redpoll_stream;
typedef struct redpoll_conversation redpoll_conversation;
typedef struct redpoll_state redpoll_state;

/* ---- Versions ---- */

/* Grows when functions are added. None is ever changed or removed, so a program works with any
 * library whose version is at least that of the header that it was compiled with. */
#define REDPOLL_ABI_VERSION 2

REDPOLL_API uint32_t redpoll_abi_version(void);

/* The release, such as "0.1.0". The string is static. */
REDPOLL_API const char *redpoll_version(void);

/* ---- Errors ---- */

/* Later releases may add codes. */
enum {
    REDPOLL_ERROR_INTERNAL = 1,         /* A bug in Redpoll. */
    REDPOLL_ERROR_INVALID_ARGUMENT = 2, /* An argument or option is wrong, or does not fit the model. */
    REDPOLL_ERROR_IO = 3,               /* A file cannot be opened or written. */
    REDPOLL_ERROR_BAD_FILE = 4,         /* A file is damaged, or is not what it should be. */
    REDPOLL_ERROR_UNSUPPORTED = 5,      /* A file needs something that Redpoll does not implement. */
    REDPOLL_ERROR_CONTEXT_FULL = 6,     /* A text is longer than the model's context. */
    REDPOLL_ERROR_DEVICE = 7,           /* The device has too little memory, or has failed. */
    REDPOLL_ERROR_DOWNLOAD = 8,         /* A model cannot be fetched from the hub. */
    REDPOLL_ERROR_CANCELLED = 9,        /* The caller stopped work that has no partial result. */
    REDPOLL_ERROR_OUT_OF_MEMORY = 10    /* The work does not fit in the memory budget. */
};

REDPOLL_API int32_t redpoll_error_code(const redpoll_error *error);

/* One line that names the cause. It lives as long as the error. */
REDPOLL_API const char *redpoll_error_message(const redpoll_error *error);

REDPOLL_API void redpoll_error_free(redpoll_error *error);

/* ---- Buffers: text, JSON, uint32_t token ids or floats ---- */

/* The bytes, aligned for uint32_t and float. A zero byte follows them, so text is a C string. */
REDPOLL_API const void *redpoll_buffer_data(const redpoll_buffer *buffer);

/* The number of bytes, without that zero. */
REDPOLL_API size_t redpoll_buffer_size(const redpoll_buffer *buffer);

REDPOLL_API void redpoll_buffer_free(redpoll_buffer *buffer);

/* ---- Models ---- */

/* Loads a file, a folder, or OWNER/REPO[@REVISION][/FILE] from the Hugging Face hub. */
REDPOLL_API redpoll_error *redpoll_model_load(const char *name, const char *options, redpoll_model **model);

/* A JSON object that describes the model. */
REDPOLL_API redpoll_error *redpoll_model_info(const redpoll_model *model, redpoll_buffer **json);

REDPOLL_API void redpoll_model_free(redpoll_model *model);

/* Writes the model `name` as GGUF if `output` ends in .gguf, or as ggmf if in .bin or .ggmf. A failure
 * leaves `output` as it was. */
REDPOLL_API redpoll_error *redpoll_convert(const char *name, const char *output, const char *options);

/* ---- Tokenizers ---- */

REDPOLL_API redpoll_error *redpoll_model_tokenizer(const redpoll_model *model, redpoll_tokenizer **tokenizer);

/* Opens "world" or "bytes", which are built in, "20b", which is the Pile models' and comes from the
 * hub, or else a tokenizer file or a folder with one. */
REDPOLL_API redpoll_error *redpoll_tokenizer_open(const char *name, redpoll_tokenizer **tokenizer);

/* The ids of plain text: there is no BOS, and the name of a control token is only its characters. */
REDPOLL_API redpoll_error *redpoll_tokenizer_encode(const redpoll_tokenizer *tokenizer, const char *text,
                                                    size_t size, redpoll_buffer **ids);

/* The text of a whole sequence, with U+FFFD for invalid bytes. Control tokens and unknown ids have none. */
REDPOLL_API redpoll_error *redpoll_tokenizer_decode(const redpoll_tokenizer *tokenizer, const uint32_t *ids,
                                                    size_t count, redpoll_buffer **text);

REDPOLL_API void redpoll_tokenizer_free(redpoll_tokenizer *tokenizer);

/* ---- Streams ----
 *
 * Starting a stream checks and tokenizes its input, and polling does the work: nothing runs between
 * calls. Polling one stream advances all that generate with the same model, in one batch. */

/* Continues raw text. Names such as <|im_end|> in it are control tokens. */
REDPOLL_API redpoll_error *redpoll_generate(const redpoll_model *model, const char *text, size_t size,
                                            const char *options, redpoll_stream **stream);

/* Replies to a JSON list of messages, such as [{"role": "user", "content": "Hello"}]. */
REDPOLL_API redpoll_error *redpoll_chat(const redpoll_model *model, const char *messages, const char *options,
                                        redpoll_stream **stream);

/* Makes a vector of each text in a JSON list of strings. */
REDPOLL_API redpoll_error *redpoll_embed(const redpoll_model *model, const char *texts, const char *options,
                                         redpoll_stream **stream);

/* Scores each document in a JSON list of strings against a query, with a reranker. Higher is better.
 * Since version 2. */
REDPOLL_API redpoll_error *redpoll_rerank(const redpoll_model *model, const char *query, size_t size,
                                          const char *documents, const char *options, redpoll_stream **stream);

/* Later releases may add events. Free the data of one that you do not know, and poll again. */
enum {
    REDPOLL_EVENT_PENDING = 0,       /* Nothing yet, and the data is NULL. */
    REDPOLL_EVENT_TEXT = 1,          /* Whole characters of the answer. */
    REDPOLL_EVENT_REASONING = 2,     /* Whole characters of the reasoning before it. */
    REDPOLL_EVENT_END = 3,           /* The completion as JSON, or all the vectors or scores as floats. */
    REDPOLL_EVENT_TOOL_CALL = 4,     /* A call has begun: JSON with its "index", "id" and "name". */
    REDPOLL_EVENT_TOOL_ARGUMENTS = 5 /* Whole characters of that call's arguments. */
};

/* Gives the next event. If none is queued, it runs one step of the model or waits for another thread's.
 * An error ends the stream too, and polling after the end is an error. On any error, `event` gets
 * REDPOLL_EVENT_END. */
REDPOLL_API redpoll_error *redpoll_stream_poll(redpoll_stream *stream, int32_t *event, redpoll_buffer **data);

/* Ends the stream at its next step, and returns at once. Polling then gives what was generated, with the
 * finish reason "cancelled", or REDPOLL_ERROR_CANCELLED for vectors and scores. */
REDPOLL_API void redpoll_stream_cancel(redpoll_stream *stream);

/* Also cancels a stream that has not ended. */
REDPOLL_API void redpoll_stream_free(redpoll_stream *stream);

/* ---- Conversations: messages, and the model's state after them ----
 *
 * A conversation never changes: each reply gives a new one. To fork or undo, use an old one again. */

/* `opening` is a JSON list of messages that are never dropped to fit a context, or NULL for none. */
REDPOLL_API redpoll_error *redpoll_conversation_new(const redpoll_model *model, const char *opening,
                                                    redpoll_conversation **conversation);

/* Replies to the conversation followed by a JSON list of further messages. */
REDPOLL_API redpoll_error *redpoll_conversation_reply(const redpoll_conversation *conversation,
                                                      const char *messages, const char *options,
                                                      redpoll_stream **stream);

/* After such a stream has given its completion: the conversation with those messages and the reply. */
REDPOLL_API redpoll_error *redpoll_stream_conversation(const redpoll_stream *stream,
                                                       redpoll_conversation **conversation);

/* The same conversation, for another owner. No state is copied. */
REDPOLL_API redpoll_error *redpoll_conversation_clone(const redpoll_conversation *conversation,
                                                      redpoll_conversation **clone);

/* Its messages, as a JSON list. */
REDPOLL_API redpoll_error *redpoll_conversation_messages(const redpoll_conversation *conversation,
                                                         redpoll_buffer **json);

/* The file appears whole or not at all. */
REDPOLL_API redpoll_error *redpoll_conversation_save(const redpoll_conversation *conversation,
                                                     const char *path);

/* Refuses a damaged file, and one that was saved with other weights. */
REDPOLL_API redpoll_error *redpoll_conversation_load(const redpoll_model *model, const char *path,
                                                     redpoll_conversation **conversation);

REDPOLL_API void redpoll_conversation_free(redpoll_conversation *conversation);

/* ---- States: RWKV's memory of one growing raw text ----
 *
 * A state never changes either. Its floats have librwkv's layout, and there are flat_state_len of them. */

/* Imports `count` floats, or with NULL and 0 gives the model's initial state. */
REDPOLL_API redpoll_error *redpoll_state_new(const redpoll_model *model, const float *floats, size_t count,
                                             redpoll_state **state);

/* Reads raw text after the state, and continues it; with {"max_tokens": 0} it only reads. The text may
 * be empty, unless the state has read nothing since it was imported. */
REDPOLL_API redpoll_error *redpoll_state_generate(const redpoll_state *state, const char *text, size_t size,
                                                  const char *options, redpoll_stream **stream);

/* After such a stream has given its completion: the state after the text and every generated token,
 * those of a stop string included. */
REDPOLL_API redpoll_error *redpoll_stream_state(const redpoll_stream *stream, redpoll_state **state);

REDPOLL_API redpoll_error *redpoll_state_export(const redpoll_state *state, redpoll_buffer **floats);

/* The final hidden state of the last token, as `width` floats. Fails if the state has read nothing. */
REDPOLL_API redpoll_error *redpoll_state_hidden(const redpoll_state *state, redpoll_buffer **floats);

REDPOLL_API void redpoll_state_free(redpoll_state *state);

#ifdef __cplusplus
}
#endif

#endif
