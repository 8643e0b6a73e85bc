// Package redpoll runs RWKV and Llama language models, through Redpoll's shared library and without cgo.
//
// [Load] a [Model], then generate, chat, embed or rerank. Everything is safe for use by many goroutines, and
// their calls on one model run together as a batch.
//
// Package redpoll/rwkv has the same engine behind the API of the seasonjs/rwkv package.
package redpoll

import "redpoll/internal/native"

// UseLibrary makes later loads use the shared library at path. Without it, the library is the file that
// REDPOLL_LIBRARY names, or else is looked for beside the program, with the redpoll command, and in the usual folders.
func UseLibrary(path string) error { return native.Use(path) }

// UseEmbeddedLibrary is [UseLibrary] for a library's content, such as go:embed gives. It is unpacked
// into the user's cache folder.
func UseEmbeddedLibrary(content []byte) error { return native.UseBytes(content) }

// An error's message names its cause, and [errors.Is] tells its kind. Work that a context stops fails
// with that context's error.
var (
	// ErrInvalidArgument means that an argument or an option is wrong, or does not fit the model.
	ErrInvalidArgument = native.ErrInvalidArgument
	// ErrIO means that a file cannot be opened or written.
	ErrIO = native.ErrIO
	// ErrBadFile means that a file is damaged, or is not what it should be.
	ErrBadFile = native.ErrBadFile
	// ErrUnsupported means that a file needs something that Redpoll does not implement.
	ErrUnsupported = native.ErrUnsupported
	// ErrContextFull means that a text is longer than the model's context.
	ErrContextFull = native.ErrContextFull
	// ErrDevice means that the device has too little memory, or has failed.
	ErrDevice = native.ErrDevice
	// ErrOutOfMemory means that the work does not fit in the budget that [Memory] sets. It is also an ErrDevice.
	ErrOutOfMemory = native.ErrOutOfMemory
	// ErrDownload means that a model cannot be fetched from the hub.
	ErrDownload = native.ErrDownload
	// ErrLibrary means that the shared library is missing or cannot be used.
	ErrLibrary = native.ErrLibrary
	// ErrClosed means that a model or a conversation has been closed.
	ErrClosed = native.ErrClosed
	// ErrInternal means a bug in Redpoll.
	ErrInternal = native.ErrInternal
)
