package native

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
)

// FileName is the library's name on this system, and searchPath the variable that lists folders of libraries.
var FileName, searchPath = func() (string, string) {
	switch runtime.GOOS {
	case "windows":
		return "redpoll_c.dll", "PATH"
	case "darwin":
		return "libredpoll_c.dylib", "DYLD_LIBRARY_PATH"
	}
	return "libredpoll_c.so", "LD_LIBRARY_PATH"
}()

var advice = "To get it, run `cargo build --release` in Redpoll's source folder, then copy target/release/" +
	FileName + " beside the program, or set REDPOLL_LIBRARY to its path"

// chosen is the library that Default gives.
var chosen atomic.Pointer[Library]

// Open opens the library at path. It becomes the default if there is none yet.
func Open(path string) (*Library, error) {
	library, err := open(path)
	if err == nil {
		chosen.CompareAndSwap(nil, library)
	}
	return library, err
}

// Use makes the library at path the default.
func Use(path string) error {
	library, err := open(path)
	if err == nil {
		chosen.Store(library)
	}
	return err
}

// Default gives the library in use, or else finds the installed one.
func Default() (*Library, error) {
	if library := chosen.Load(); library != nil {
		return library, nil
	}
	path, err := find(folders())
	if err != nil {
		return nil, err
	}
	return Open(path)
}

func find(folders []string) (string, error) {
	if path := os.Getenv("REDPOLL_LIBRARY"); path != "" {
		if _, err := os.Stat(path); err != nil {
			return "", Errorf(ErrLibrary, "REDPOLL_LIBRARY names no file: %v. %s", err, advice)
		}
		// The system would search its own folders for a bare name.
		return filepath.Abs(path)
	}
	for _, folder := range folders {
		path := filepath.Join(folder, FileName)
		if _, err := os.Stat(path); err == nil {
			return path, nil
		}
	}
	return "", Errorf(ErrLibrary, "%s is not in %s. %s", FileName, strings.Join(folders, ", "), advice)
}

// folders lists where the library may be installed. None depends on the working directory, whose
// files may be anybody's.
func folders() []string {
	var list []string
	if program, err := os.Executable(); err == nil {
		list = append(list, filepath.Dir(program), filepath.Join(program, "..", "..", "lib"))
	}
	list = append(list, filepath.SplitList(os.Getenv(searchPath))...)
	// The release archive has the command in bin, and the library in lib.
	if command, err := exec.LookPath("redpoll"); err == nil {
		if command, err = filepath.EvalSymlinks(command); err == nil {
			list = append(list, filepath.Join(command, "..", "..", "lib"))
		}
	}
	if runtime.GOOS != "windows" {
		list = append(list, filepath.Join(os.Getenv("HOME"), ".local", "lib"), "/usr/local/lib", "/usr/lib")
	}
	return slices.DeleteFunc(list, func(folder string) bool { return !filepath.IsAbs(folder) })
}

// UseBytes makes the library with this content the default. Systems load libraries only from files,
// so it is kept in the user's cache folder, or failing that in a temporary one.
func UseBytes(content []byte) error {
	if cache, err := os.UserCacheDir(); err == nil {
		// The checksum only keeps releases apart: unpack compares every byte.
		folder := filepath.Join(cache, "redpoll", fmt.Sprintf("%08x", crc32.ChecksumIEEE(content)))
		if path, err := unpack(content, folder); err == nil && Use(path) == nil {
			return nil
		}
	}
	folder, err := os.MkdirTemp("", "redpoll-")
	if err != nil {
		return Errorf(ErrLibrary, "cannot unpack the library: %v", err)
	}
	defer os.RemoveAll(folder)
	path, err := unpack(content, folder)
	if err != nil {
		return Errorf(ErrLibrary, "cannot unpack the library: %v", err)
	}
	return Use(path)
}

func unpack(content []byte, folder string) (string, error) {
	path := filepath.Join(folder, FileName)
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, content) {
		return path, nil
	}
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return "", err
	}
	return path, Replace(path, FileName, func(partial string) error { return os.WriteFile(partial, content, 0o700) })
}

// Replace has write make a file with this name in a new folder beside path, and moves that to path.
func Replace(path, name string, write func(partial string) error) error {
	folder, err := os.MkdirTemp(filepath.Dir(path), ".redpoll-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	partial := filepath.Join(folder, name)
	if err := write(partial); err != nil {
		return err
	}
	return os.Rename(partial, path)
}
