package native

import (
	"runtime"
	"sync"
)

// maxCalls bounds a model's calls in progress. Each holds a thread, and Go dies at 10,000 of those.
const maxCalls = 256

// A family is a model and every object made from it. Each keeps the weights, so they close together.
type family struct {
	library *Library
	calls   chan struct{}
	closed  chan struct{}

	mutex sync.Mutex
	// The members that are open; nil once the family is closed.
	members map[*member]struct{}
}

type member struct {
	pointer pointer
	free    func(pointer)
	// Calls in progress, and one more while it is open. Whoever takes away the last frees it.
	users int
}

func (l *Library) newFamily() *family {
	return &family{
		library: l,
		calls:   make(chan struct{}, maxCalls),
		closed:  make(chan struct{}),
		members: make(map[*member]struct{}),
	}
}

// An object is one of the library's. It may be closed at any time, even during a call, and the
// garbage collector closes it if nobody does.
type object struct {
	*family
	member *member
}

// adopt takes over what create makes.
func (f *family) adopt(free func(pointer), create func(out *pointer) pointer) (*object, error) {
	m := &member{free: free, users: 1}
	if err := f.library.check(create(&m.pointer)); err != nil {
		return nil, err
	}
	f.mutex.Lock()
	isOpen := f.members != nil
	if isOpen {
		f.members[m] = struct{}{}
	}
	f.mutex.Unlock()
	if !isOpen {
		free(m.pointer)
		return nil, ErrClosed
	}
	o := &object{f, m}
	runtime.AddCleanup(o, f.close, m)
	return o, nil
}

func (f *family) release(m *member) {
	f.mutex.Lock()
	m.users--
	isLast := m.users == 0
	f.mutex.Unlock()
	if isLast {
		m.free(m.pointer)
	}
}

func (f *family) close(m *member) {
	f.mutex.Lock()
	_, isOpen := f.members[m]
	delete(f.members, m)
	f.mutex.Unlock()
	if isOpen {
		f.release(m)
	}
}

func (f *family) closeAll() {
	f.mutex.Lock()
	members := f.members
	f.members = nil
	f.mutex.Unlock()
	if members != nil {
		close(f.closed)
	}
	for m := range members {
		f.release(m)
	}
}

// Close frees the object once no call is using it. Closing it again does nothing.
func (o *object) Close() { o.close(o.member) }

// Done is closed when the object's model is.
func (o *object) Done() <-chan struct{} { return o.closed }

// use keeps the object from being freed during call.
func (o *object) use(call func(self pointer) error) error {
	defer runtime.KeepAlive(o)
	o.calls <- struct{}{}
	defer func() { <-o.calls }()

	o.mutex.Lock()
	_, isOpen := o.members[o.member]
	if isOpen {
		o.member.users++
	}
	o.mutex.Unlock()
	if !isOpen {
		return ErrClosed
	}
	defer o.release(o.member)
	return call(o.member.pointer)
}

// derive calls a function that makes another object of the family.
func (o *object) derive(free func(pointer), create func(self pointer, out *pointer) pointer) (made *object, err error) {
	err = o.use(func(self pointer) (err error) {
		made, err = o.adopt(free, func(out *pointer) pointer { return create(self, out) })
		return err
	})
	return made, err
}

// read calls a function that gives a buffer.
func read[T byte | uint32 | float32](o *object, call func(self pointer, out *pointer) pointer) ([]T, error) {
	var buffer pointer
	if err := o.use(func(self pointer) error { return o.library.check(call(self, &buffer)) }); err != nil {
		return nil, err
	}
	return takeBuffer[T](o.library, buffer), nil
}
