package rwkv

import "redpoll/internal/native"

// PredictStream is Predict in the background. It sends the text to output in pieces of whole characters,
// and then closes output. Errors are never sent: ask Err.
//
// The prediction does not wait for output's reader, so a slow one holds up no other call.
func (s *RwkvState) PredictStream(input string, output chan string) {
	if s == nil || s.weights == nil {
		if output != nil {
			close(output)
		}
		return
	}
	inTurn, pieces := s.enqueue(), make(chan string)
	var err error
	go func() {
		defer close(pieces)
		err = inTurn(func() error {
			if output == nil {
				return invalid("the output channel is nil")
			}
			_, err := s.predict(input, func(piece native.Piece) bool {
				pieces <- piece.Text
				return true
			})
			return err
		})
	}()
	go func() {
		if !relay(pieces, output, s.weights.Done()) {
			err = native.ErrClosed
		}
		s.streamErr.Store(&err)
		if output != nil {
			close(output)
		}
	}()
}

// relay passes pieces on without ever blocking their sender, and returns after that has closed the
// channel. Once done is closed it drops them, and then reports false.
func relay(pieces <-chan string, output chan<- string, done <-chan struct{}) bool {
	var waiting []string
	for pieces != nil || len(waiting) > 0 {
		var reader chan<- string
		var first string
		if len(waiting) > 0 {
			reader, first = output, waiting[0]
		}
		select {
		case piece, isOpen := <-pieces:
			if isOpen {
				waiting = append(waiting, piece)
			} else {
				pieces = nil
			}
		case reader <- first:
			waiting = waiting[1:]
		case <-done:
			if pieces != nil {
				for range pieces {
				}
			}
			return false
		}
	}
	return true
}

// Err gives the error of the PredictStream that ended last, or nil. Call it once the channel is closed.
func (s *RwkvState) Err() error {
	if s == nil || s.weights == nil {
		return errNoState
	}
	if err := s.streamErr.Load(); err != nil {
		return *err
	}
	return nil
}
