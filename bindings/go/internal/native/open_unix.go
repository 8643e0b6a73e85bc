//go:build unix

package native

import "github.com/ebitengine/purego"

// openFile loads a shared library, and returns the way to find its functions.
func openFile(path string) (func(name string) (uintptr, error), error) {
	library, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL)
	return func(name string) (uintptr, error) { return purego.Dlsym(library, name) }, err
}
