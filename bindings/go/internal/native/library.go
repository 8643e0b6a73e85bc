// Package native calls the functions of include/redpoll.h, and owns the objects that they return.
package native

import (
	"unsafe"

	"github.com/ebitengine/purego"
)

// abiVersion is the REDPOLL_ABI_VERSION that has every function below.
const abiVersion = 2

// A pointer is the address of one of the library's objects.
type pointer = uintptr

// A Library is an open shared library. It is never closed, since its threads may outlive any model.
type Library struct {
	errorCode    func(failure pointer) int32
	errorMessage func(failure pointer) string
	errorFree    func(failure pointer)

	bufferData func(buffer pointer) unsafe.Pointer
	bufferSize func(buffer pointer) uintptr
	bufferFree func(buffer pointer)

	modelLoad      func(name, options string, model *pointer) pointer
	modelInfo      func(model pointer, json *pointer) pointer
	modelTokenizer func(model pointer, tokenizer *pointer) pointer
	modelFree      func(model pointer)
	convert        func(name, output, options string) pointer

	tokenizerOpen   func(name string, tokenizer *pointer) pointer
	tokenizerEncode func(tokenizer pointer, text *byte, size uintptr, ids *pointer) pointer
	tokenizerDecode func(tokenizer pointer, ids *uint32, count uintptr, text *pointer) pointer
	tokenizerFree   func(tokenizer pointer)

	generate           func(model pointer, text *byte, size uintptr, options string, stream *pointer) pointer
	chat               func(model pointer, messages, options string, stream *pointer) pointer
	embed              func(model pointer, texts, options string, stream *pointer) pointer
	rerank             func(model pointer, query *byte, size uintptr, documents, options string, stream *pointer) pointer
	streamPoll         func(stream pointer, event *int32, data *pointer) pointer
	streamConversation func(stream pointer, conversation *pointer) pointer
	streamState        func(stream pointer, state *pointer) pointer
	streamFree         func(stream pointer)

	conversationNew      func(model pointer, opening string, conversation *pointer) pointer
	conversationLoad     func(model pointer, path string, conversation *pointer) pointer
	conversationReply    func(conversation pointer, messages, options string, stream *pointer) pointer
	conversationClone    func(conversation pointer, clone *pointer) pointer
	conversationMessages func(conversation pointer, json *pointer) pointer
	conversationSave     func(conversation pointer, path string) pointer
	conversationFree     func(conversation pointer)

	stateNew      func(model pointer, floats *float32, count uintptr, state *pointer) pointer
	stateGenerate func(state pointer, text *byte, size uintptr, options string, stream *pointer) pointer
	stateExport   func(state pointer, floats *pointer) pointer
	stateHidden   func(state pointer, floats *pointer) pointer
	stateFree     func(state pointer)
}

func open(path string) (*Library, error) {
	if err := checkPaths(path); err != nil {
		return nil, err
	}
	find, err := openFile(path)
	if err != nil {
		return nil, Errorf(ErrLibrary, "cannot open the library %q: %v", path, err)
	}
	bind := func(name string, function any) error {
		address, err := find("redpoll_" + name)
		if err != nil {
			return Errorf(ErrLibrary, "%q is not Redpoll's %s: it has no redpoll_%s. %s", path, FileName, name, advice)
		}
		purego.RegisterFunc(function, address)
		return nil
	}
	var version func() uint32
	if err := bind("abi_version", &version); err != nil {
		return nil, err
	}
	if found := version(); found < abiVersion {
		return nil, Errorf(ErrLibrary, "%q has ABI version %d, but %d is needed. %s", path, found, abiVersion, advice)
	}
	l := new(Library)
	for name, function := range map[string]any{
		"error_code":            &l.errorCode,
		"error_message":         &l.errorMessage,
		"error_free":            &l.errorFree,
		"buffer_data":           &l.bufferData,
		"buffer_size":           &l.bufferSize,
		"buffer_free":           &l.bufferFree,
		"model_load":            &l.modelLoad,
		"model_info":            &l.modelInfo,
		"model_tokenizer":       &l.modelTokenizer,
		"model_free":            &l.modelFree,
		"convert":               &l.convert,
		"tokenizer_open":        &l.tokenizerOpen,
		"tokenizer_encode":      &l.tokenizerEncode,
		"tokenizer_decode":      &l.tokenizerDecode,
		"tokenizer_free":        &l.tokenizerFree,
		"generate":              &l.generate,
		"chat":                  &l.chat,
		"embed":                 &l.embed,
		"rerank":                &l.rerank,
		"stream_poll":           &l.streamPoll,
		"stream_conversation":   &l.streamConversation,
		"stream_state":          &l.streamState,
		"stream_free":           &l.streamFree,
		"conversation_new":      &l.conversationNew,
		"conversation_load":     &l.conversationLoad,
		"conversation_reply":    &l.conversationReply,
		"conversation_clone":    &l.conversationClone,
		"conversation_messages": &l.conversationMessages,
		"conversation_save":     &l.conversationSave,
		"conversation_free":     &l.conversationFree,
		"state_new":             &l.stateNew,
		"state_generate":        &l.stateGenerate,
		"state_export":          &l.stateExport,
		"state_hidden":          &l.stateHidden,
		"state_free":            &l.stateFree,
	} {
		if err := bind(name, function); err != nil {
			return nil, err
		}
	}
	return l, nil
}

// check turns what a function returned into an error, and frees it.
func (l *Library) check(failure pointer) error {
	if failure == 0 {
		return nil
	}
	defer l.errorFree(failure)
	return Errorf(kindOf(l.errorCode(failure)), "%s", l.errorMessage(failure))
}

// takeBuffer copies a buffer's items, and frees it.
func takeBuffer[T byte | uint32 | float32](l *Library, buffer pointer) []T {
	defer l.bufferFree(buffer)
	var item T
	items := make([]T, l.bufferSize(buffer)/unsafe.Sizeof(item))
	copy(items, unsafe.Slice((*T)(l.bufferData(buffer)), len(items)))
	return items
}

// Convert is redpoll_convert.
func (l *Library) Convert(name, output string, options Options) error {
	if err := checkPaths(name, output); err != nil {
		return err
	}
	encoded, err := options.encode()
	if err != nil {
		return err
	}
	return l.check(l.convert(name, output, encoded))
}
