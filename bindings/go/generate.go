package redpoll

import (
	"context"
	"errors"
	"iter"

	"redpoll/internal/native"
)

// A Message is one turn of a conversation. Its content is always text, never control tokens.
type Message struct {
	// Role is "system", "user", "assistant" or "tool".
	Role    string `json:"role"`
	Content string `json:"content"`
	// Reasoning is what an assistant thought first, for a chat template that shows it.
	Reasoning string `json:"reasoning,omitempty"`
	// ToolCalls are those that an assistant made.
	ToolCalls []ToolCall `json:"tool_calls,omitempty"`
	// ToolCallID is the call that a tool's message answers.
	ToolCallID string `json:"tool_call_id,omitempty"`
}

// System makes instructions for a whole conversation.
func System(content string) Message { return Message{Role: "system", Content: content} }

// User makes a person's turn.
func User(content string) Message { return Message{Role: "user", Content: content} }

// Assistant makes an earlier answer.
func Assistant(content string) Message { return Message{Role: "assistant", Content: content} }

// A Completion is everything that one call generated.
type Completion struct {
	// Text is the answer, without reasoning or a stop string.
	Text      string `json:"text"`
	Reasoning string `json:"reasoning"`
	// ToolCalls follow the text. Unless FinishReason is "tool_calls", the last may be cut short.
	ToolCalls []ToolCall `json:"tool_calls"`
	// Tokens includes those that ended the text.
	Tokens []int `json:"tokens"`
	// Logprobs has an entry for each token, if the option of that name was given.
	Logprobs []Logprob `json:"logprobs"`
	// PromptLogprobs has one for each of the prompt's tokens but the first, if that option was given.
	PromptLogprobs []Logprob `json:"prompt_logprobs"`
	// FinishReason is "stop", "tool_calls", or "length" at the token limit or the end of the context.
	FinishReason string `json:"finish_reason"`
	PromptTokens int    `json:"prompt_tokens"`
	// CachedTokens counts the prompt's tokens that did not have to be read again.
	CachedTokens int `json:"cached_tokens"`
}

// A Logprob is the natural logarithm of a token's probability, before any penalty, filter or temperature.
type Logprob struct {
	Token   int     `json:"token"`
	Logprob float64 `json:"logprob"`
	// Text is the token's, with U+FFFD for a part of a character.
	Text string `json:"text"`
	// Top has the likeliest tokens at a generated token's position, the likeliest first.
	Top []Logprob `json:"top"`
}

// An Event is a part of a stream. Pieces are whole characters, and join to the completion's fields.
type Event struct {
	Text      string
	Reasoning string
	// ToolCall is a call that has begun. It has no arguments yet.
	ToolCall *ToolCall
	// ToolArguments is more of the latest call's arguments.
	ToolArguments string
	// Completion is set in the last event only.
	Completion *Completion
}

// Generate continues raw text. Names such as <|im_end|> in it are control tokens.
func (m *Model) Generate(ctx context.Context, prompt string, options ...Option) (*Completion, error) {
	return last(m.GenerateStream(ctx, prompt, options...))
}

// Chat replies to messages.
func (m *Model) Chat(ctx context.Context, messages []Message, options ...Option) (*Completion, error) {
	return last(m.ChatStream(ctx, messages, options...))
}

// GenerateStream is [Model.Generate], piece by piece. Each loop over it generates anew, and leaving the
// loop cancels that. It ends with a completion or an error.
func (m *Model) GenerateStream(ctx context.Context, prompt string, options ...Option) iter.Seq2[Event, error] {
	return stream(ctx, func() (native.Stream, error) { return m.native.Generate(prompt, collect(options)) })
}

// ChatStream is to [Model.Chat] what [Model.GenerateStream] is to [Model.Generate].
func (m *Model) ChatStream(ctx context.Context, messages []Message, options ...Option) iter.Seq2[Event, error] {
	messages = append([]Message{}, messages...)
	return stream(ctx, func() (native.Stream, error) { return m.native.Chat(messages, collect(options)) })
}

func stream(ctx context.Context, start func() (native.Stream, error)) iter.Seq2[Event, error] {
	return events(func(onPiece native.OnPiece, completion *Completion) error {
		stream, err := start()
		if err != nil {
			return err
		}
		defer stream.Close()
		return stream.Complete(ctx, onPiece, completion)
	})
}

// events yields the pieces that run gives, and after it has returned, its completion or its error.
func events(run func(native.OnPiece, *Completion) error) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		onPiece := func(piece native.Piece) bool {
			event := Event{Text: piece.Text, Reasoning: piece.Reasoning, ToolArguments: piece.ToolArguments}
			if call := piece.ToolCall; call != nil {
				event.ToolCall = &ToolCall{ID: call.ID, Name: call.Name}
			}
			return yield(event, nil)
		}
		completion := new(Completion)
		if err := run(onPiece, completion); err == nil {
			yield(Event{Completion: completion}, nil)
		} else if !errors.Is(err, native.ErrStopped) {
			yield(Event{}, err)
		}
	}
}

func last(events iter.Seq2[Event, error]) (*Completion, error) {
	var event Event
	var err error
	for event, err = range events {
	}
	return event.Completion, err
}
