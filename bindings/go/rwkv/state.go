package rwkv

import (
	"context"
	"runtime"
	"sync/atomic"

	"redpoll/internal/native"
)

// RwkvState is what a model remembers of one text: every input, and every predicted token. It is freed
// by the garbage collector, or with its model.
type RwkvState struct {
	weights *weights
	options *RwkvOptions
	// The latest call's channel, which it closes when it is done. Only the call whose turn it is may
	// use current.
	latest    atomic.Pointer[chan struct{}]
	current   native.State
	streamErr atomic.Pointer[error]
}

var errNoState = invalid("the state did not come from InitState")

// InitState gives a new state that has read the first prompt, if there is one.
func (m *RwkvModel) InitState(prompt ...string) (*RwkvState, error) {
	m.mutex.Lock()
	loaded := m.loaded
	m.mutex.Unlock()
	if loaded == nil {
		return nil, m.options.report(invalid("no model is loaded: call LoadFromFile first"))
	}
	current, err := loaded.start(prompt)
	if err != nil {
		return nil, m.options.report(err)
	}
	noteGarbage(4 * loaded.stateLength)
	return &RwkvState{weights: loaded, options: &m.options, current: current}, nil
}

var unseenBytes atomic.Int64

// noteGarbage runs the garbage collector after every 256 MiB of new states. It cannot see their memory,
// so a program with a small heap could abandon gigabytes of them before it ran by itself.
func noteGarbage(bytes int) {
	if unseenBytes.Add(int64(bytes)) > 256<<20 {
		unseenBytes.Store(0)
		runtime.GC()
	}
}

func (w *weights) start(prompt []string) (native.State, error) {
	blank, err := w.NewState(nil)
	if err != nil || len(prompt) == 0 || prompt[0] == "" {
		return blank, err
	}
	defer blank.Close()
	return read(blank, prompt[0])
}

// read gives the state after text.
func read(state native.State, text string) (native.State, error) {
	_, next, err := generate(state, text, native.Options{"max_tokens": 0}, nil)
	return next, err
}

func generate(
	state native.State, input string, options native.Options, onPiece native.OnPiece,
) (output string, next native.State, err error) {
	stream, err := state.Generate(input, options)
	if err != nil {
		return "", next, err
	}
	defer stream.Close()
	var completion struct{ Text string }
	if err := stream.Complete(context.Background(), onPiece, &completion); err != nil {
		return "", next, err
	}
	next, err = stream.State()
	return completion.Text, next, err
}

// enqueue takes the next place in line. The function that it returns must be called, and waits for that turn.
func (s *RwkvState) enqueue() func(work func() error) error {
	if s == nil || s.weights == nil {
		return func(func() error) error { return errNoState }
	}
	done := make(chan struct{})
	previous := s.latest.Swap(&done)
	return func(work func() error) error {
		defer close(done)
		if previous != nil {
			<-*previous
		}
		return s.options.report(work())
	}
}

func (s *RwkvState) inTurn(work func() error) error { return s.enqueue()(work) }

// become moves on to next, unless there was an error.
func (s *RwkvState) become(next native.State, err error) error {
	if err == nil {
		s.current.Close()
		s.current = next
	}
	return err
}

// CleanState starts the state anew, as InitState would, and returns it.
func (s *RwkvState) CleanState(prompt ...string) (*RwkvState, error) {
	if err := s.inTurn(func() error { return s.become(s.weights.start(prompt)) }); err != nil {
		return nil, err
	}
	return s, nil
}

// Predict reads input, and continues it up to the stop string, the end of the text or the token limit.
// After an error the state is as it was.
func (s *RwkvState) Predict(input string) (output string, err error) {
	err = s.inTurn(func() (err error) {
		output, err = s.predict(input, nil)
		return err
	})
	return output, err
}

func (s *RwkvState) predict(input string, onPiece native.OnPiece) (string, error) {
	output, next, err := generate(s.current, input, s.options.sampling(), onPiece)
	return output, s.become(next, err)
}

// GetEmbedding gives the whole state that would follow input, or with distill the last token's final
// hidden state, which has one number for each of the model's channels. The state does not change.
func (s *RwkvState) GetEmbedding(input string, distill bool) (embedding []float32, err error) {
	err = s.inTurn(func() (err error) {
		after := s.current
		if input != "" {
			if after, err = read(s.current, input); err != nil {
				return err
			}
			defer after.Close()
		}
		if distill {
			embedding, err = after.Hidden()
		} else {
			embedding, err = after.Export()
		}
		return err
	})
	return embedding, err
}

// SaveState gives a copy of the state, in rwkv.cpp's layout.
func (s *RwkvState) SaveState() ([]float32, error) { return s.GetEmbedding("", false) }

// LoadState replaces the state with a copy of what SaveState gave. That holds no logits, so the next
// prediction's input must not be empty.
func (s *RwkvState) LoadState(state []float32) error {
	return s.inTurn(func() error {
		if len(state) != s.weights.stateLength {
			return invalid("this model's state has %d floats, not %d", s.weights.stateLength, len(state))
		}
		return s.become(s.weights.NewState(state))
	})
}
