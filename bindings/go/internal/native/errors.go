package native

import (
	"errors"
	"fmt"
)

// The kinds of error. Package redpoll exports and describes them.
var (
	ErrInternal        = errors.New("redpoll: internal error")
	ErrInvalidArgument = errors.New("redpoll: invalid argument")
	ErrIO              = errors.New("redpoll: cannot read or write a file")
	ErrBadFile         = errors.New("redpoll: bad file")
	ErrUnsupported     = errors.New("redpoll: unsupported")
	ErrContextFull     = errors.New("redpoll: the context is full")
	ErrDevice          = errors.New("redpoll: the device has failed")
	ErrDownload        = errors.New("redpoll: cannot download")
	ErrOutOfMemory     = fmt.Errorf("redpoll: over the memory budget (%w)", ErrDevice)
	ErrLibrary         = errors.New("redpoll: no usable library")
	ErrClosed          = errors.New("redpoll: used after Close")
)

// kindOf gives the kind for a REDPOLL_ERROR code.
func kindOf(code int32) error {
	kinds := map[int32]error{
		2: ErrInvalidArgument, 3: ErrIO, 4: ErrBadFile, 5: ErrUnsupported,
		6: ErrContextFull, 7: ErrDevice, 8: ErrDownload, 10: ErrOutOfMemory,
	}
	if kind, ok := kinds[code]; ok {
		return kind
	}
	return ErrInternal
}

type failure struct {
	kind    error
	message string
}

func (f *failure) Error() string { return "redpoll: " + f.message }
func (f *failure) Unwrap() error { return f.kind }

// Errorf makes an error that errors.Is matches with kind.
func Errorf(kind error, format string, values ...any) error {
	return &failure{kind, fmt.Sprintf(format, values...)}
}
