package redpoll

import (
	"context"
	"iter"
	"sync"

	"redpoll/internal/native"
)

// A Conversation is messages and the model's state after them, so a follow-up reads only what is new.
//
// Replies run one at a time, and each changes the conversation only once it is complete: after an error,
// a cancellation or leaving a stream early, it is as it was. Other methods do not wait for a reply.
type Conversation struct {
	// Holds a value while a reply is in progress.
	replying chan struct{}

	mutex    sync.RWMutex
	current  native.Conversation
	isClosed bool
}

func newConversation(current native.Conversation, err error) (*Conversation, error) {
	if err != nil {
		return nil, err
	}
	return &Conversation{replying: make(chan struct{}, 1), current: current}, nil
}

// NewConversation starts a conversation. When a Llama's context fills, the oldest turns are dropped,
// but never the opening.
func (m *Model) NewConversation(opening ...Message) (*Conversation, error) {
	return newConversation(m.native.NewConversation(opening))
}

// LoadConversation reads what [Conversation.Save] wrote with the same weights.
func (m *Model) LoadConversation(path string) (*Conversation, error) {
	return newConversation(m.native.LoadConversation(path))
}

// Say adds a user's turn, and generates and adds the reply.
func (c *Conversation) Say(ctx context.Context, text string, options ...Option) (*Completion, error) {
	return last(c.SayStream(ctx, text, options...))
}

// SayStream is to [Conversation.Say] what [Model.GenerateStream] is to [Model.Generate].
func (c *Conversation) SayStream(ctx context.Context, text string, options ...Option) iter.Seq2[Event, error] {
	return c.ReplyStream(ctx, []Message{User(text)}, options...)
}

// Reply is [Conversation.Say] for any messages, such as the results of tools.
func (c *Conversation) Reply(ctx context.Context, messages []Message, options ...Option) (*Completion, error) {
	return last(c.ReplyStream(ctx, messages, options...))
}

// ReplyStream is to [Conversation.Reply] what [Model.GenerateStream] is to [Model.Generate].
func (c *Conversation) ReplyStream(ctx context.Context, messages []Message, options ...Option) iter.Seq2[Event, error] {
	messages = append([]Message{}, messages...)
	return events(func(onPiece native.OnPiece, completion *Completion) error {
		select {
		case c.replying <- struct{}{}:
			defer func() { <-c.replying }()
		case <-ctx.Done():
			return ctx.Err()
		}
		// Only a reply replaces current, so this one may read it without the mutex.
		stream, err := c.current.Reply(messages, collect(options))
		if err != nil {
			return err
		}
		defer stream.Close()
		if err := stream.Complete(ctx, onPiece, completion); err != nil {
			return err
		}
		return c.advance(stream)
	})
}

func (c *Conversation) advance(completed native.Stream) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.isClosed {
		return ErrClosed
	}
	next, err := completed.Conversation()
	if err == nil {
		c.current.Close()
		c.current = next
	}
	return err
}

// Messages gives the opening and the turns. Replies are kept without their reasoning.
func (c *Conversation) Messages() (messages []Message, err error) {
	c.mutex.RLock()
	defer c.mutex.RUnlock()
	err = c.current.Messages(&messages)
	return messages, err
}

// Fork gives a conversation that goes on separately from here. No state is copied.
func (c *Conversation) Fork() (*Conversation, error) {
	c.mutex.RLock()
	defer c.mutex.RUnlock()
	return newConversation(c.current.Clone())
}

// Save writes the messages and the state. The file appears whole or not at all.
func (c *Conversation) Save(path string) error {
	c.mutex.RLock()
	defer c.mutex.RUnlock()
	return c.current.Save(path)
}

// Close frees the conversation's states. Closing it again does nothing.
func (c *Conversation) Close() error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.isClosed = true
	c.current.Close()
	return nil
}
