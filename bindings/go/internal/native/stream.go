package native

import (
	"context"
	"encoding/json"
	"errors"
	"unsafe"
)

// The REDPOLL_EVENT codes.
const (
	eventText          = 1
	eventReasoning     = 2
	eventEnd           = 3
	eventToolCall      = 4
	eventToolArguments = 5
)

// ErrStopped says that a stream's reader wanted no more.
var ErrStopped = errors.New("redpoll: the stream was abandoned")

// A Stream is a redpoll_stream. Closing it cancels its work.
type Stream struct{ *object }

func (m Model) Generate(text string, options Options) (Stream, error) {
	return m.startWithText(m.library.generate, text, options)
}

func (s State) Generate(text string, options Options) (Stream, error) {
	return s.startWithText(s.library.stateGenerate, text, options)
}

func (m Model) Chat(messages any, options Options) (Stream, error) {
	return m.startWithList(m.library.chat, messages, "the messages", options)
}

func (c Conversation) Reply(messages any, options Options) (Stream, error) {
	return c.startWithList(c.library.conversationReply, messages, "the messages", options)
}

func (m Model) Embed(texts []string, options Options) (Stream, error) {
	return m.startWithList(m.library.embed, texts, "the texts", options)
}

func (m Model) Rerank(query string, documents []string, options Options) (Stream, error) {
	call := func(self pointer, documents, options string, out *pointer) pointer {
		return m.library.rerank(self, unsafe.StringData(query), uintptr(len(query)), documents, options, out)
	}
	// A nil slice would be encoded as null.
	return m.startWithList(call, append([]string{}, documents...), "the documents", options)
}

func (o *object) startWithText(
	call func(pointer, *byte, uintptr, string, *pointer) pointer, text string, options Options,
) (Stream, error) {
	return o.start(options, func(self pointer, options string, out *pointer) pointer {
		return call(self, unsafe.StringData(text), uintptr(len(text)), options, out)
	})
}

func (o *object) startWithList(
	call func(pointer, string, string, *pointer) pointer, list any, what string, options Options,
) (Stream, error) {
	encoded, err := encode(list, what)
	if err != nil {
		return Stream{}, err
	}
	return o.start(options, func(self pointer, options string, out *pointer) pointer {
		return call(self, encoded, options, out)
	})
}

func (o *object) start(options Options, call func(self pointer, options string, out *pointer) pointer) (Stream, error) {
	encoded, err := options.encode()
	if err != nil {
		return Stream{}, err
	}
	made, err := o.derive(o.library.streamFree, func(self pointer, out *pointer) pointer { return call(self, encoded, out) })
	return Stream{made}, err
}

// A Piece is one event before the end. It has one of its fields.
type Piece struct {
	Text, Reasoning, ToolArguments string
	ToolCall                       *struct{ ID, Name string }
}

// OnPiece gets a piece, and returns whether to go on.
type OnPiece func(Piece) bool

// Complete polls to the end, and decodes the completion into result. onPiece may be nil.
func (s Stream) Complete(ctx context.Context, onPiece OnPiece, result any) error {
	encoded, err := drain[byte](ctx, s, onPiece)
	if err != nil {
		return err
	}
	return json.Unmarshal(encoded, result)
}

// Vectors polls an embedding or a reranking to its end.
func (s Stream) Vectors(ctx context.Context) ([]float32, error) { return drain[float32](ctx, s, nil) }

func drain[T byte | float32](ctx context.Context, s Stream, onPiece OnPiece) ([]T, error) {
	var event int32
	var data pointer
	poll := func(self pointer) error { return s.library.check(s.library.streamPoll(self, &event, &data)) }
	for goesOn := true; goesOn; {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if err := s.use(poll); err != nil {
			return nil, err
		}
		switch {
		case event == eventEnd:
			return takeBuffer[T](s.library, data), nil
		case onPiece == nil || data == 0:
			s.library.bufferFree(data)
		default:
			piece, err := readPiece(event, takeBuffer[byte](s.library, data))
			if err != nil {
				return nil, err
			}
			goesOn = piece == Piece{} || onPiece(piece)
		}
	}
	return nil, ErrStopped
}

// readPiece gives an empty piece for an event of a later library.
func readPiece(event int32, data []byte) (piece Piece, err error) {
	switch event {
	case eventText:
		piece.Text = string(data)
	case eventReasoning:
		piece.Reasoning = string(data)
	case eventToolCall:
		err = json.Unmarshal(data, &piece.ToolCall)
	case eventToolArguments:
		piece.ToolArguments = string(data)
	}
	return piece, err
}

// Conversation is the one with the completed reply.
func (s Stream) Conversation() (Conversation, error) {
	made, err := s.derive(s.library.conversationFree, s.library.streamConversation)
	return Conversation{made}, err
}

// State is the one after the completed text.
func (s Stream) State() (State, error) {
	made, err := s.derive(s.library.stateFree, s.library.streamState)
	return State{made}, err
}
