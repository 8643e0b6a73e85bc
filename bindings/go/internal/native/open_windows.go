package native

import "syscall"

// openFile loads a shared library, and returns the way to find its functions.
func openFile(path string) (func(name string) (uintptr, error), error) {
	library, err := syscall.LoadLibrary(path)
	return func(name string) (uintptr, error) { return syscall.GetProcAddress(library, name) }, err
}
