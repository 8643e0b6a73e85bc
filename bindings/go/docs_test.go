package redpoll_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"redpoll/internal/native"
	. "redpoll/internal/testmodels"
)

func run(t *testing.T, folder string, environment []string, program string, arguments ...string) string {
	t.Helper()
	command := exec.Command(program, arguments...)
	command.Dir, command.Env = folder, append(os.Environ(), environment...)
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", command, err, output)
	}
	return string(output)
}

func copyFile(from, to string) { Check(os.WriteFile(to, Must(os.ReadFile(from)), 0o700)) }

// The examples are built as a user's would be: in another module, set up as the page says, without cgo.
func TestTheExamplesInTheDocs(t *testing.T) {
	model, module := Scripted(t, "Wren"+End), t.TempDir()
	page := strings.ReplaceAll(string(Must(os.ReadFile("../../docs/go.md"))), "\r\n", "\n")
	examples := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(page, -1)
	outputs := []string{"Wren\n", "Wren\nWren\n5 messages\n1 vector of 16\n", "Wren\nWren\n", "rwkv4\n"}
	if len(examples) != len(outputs) {
		t.Fatalf("the page has %d examples", len(examples))
	}
	for index, example := range examples {
		folder := filepath.Join(module, fmt.Sprint("example", index))
		Check(os.Mkdir(folder, 0o700))
		Check(os.WriteFile(filepath.Join(folder, "main.go"), []byte(example[1]), 0o600))
	}
	copyFile(LibraryPath(t), filepath.Join(module, "example3", "libredpoll_c.so"))

	noCgo := []string{"CGO_ENABLED=0", "GOWORK=off", "GOPROXY=off"}
	run(t, module, noCgo, "go", "mod", "init", "app")
	// The checksums are those that this module has had verified, so that none is looked up.
	copyFile("go.sum", filepath.Join(module, "go.sum"))
	run(t, module, noCgo, "go", "mod", "edit", "-replace", "redpoll="+Must(os.Getwd()))
	run(t, module, noCgo, "go", "mod", "tidy")
	run(t, module, noCgo, "go", "build", "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s", "-o", "bin/", "./...")
	program := func(index int) string { return filepath.Join(module, "bin", fmt.Sprint("example", index)) }

	home := t.TempDir()
	bare := []string{"REDPOLL_LIBRARY=", "LD_LIBRARY_PATH=", "XDG_CACHE_HOME=", "HOME=" + home}
	// The embedded library is unpacked, then found again, then repaired, then used with no cache folder.
	Equal(t, run(t, home, bare, program(3), model), outputs[3])
	Equal(t, run(t, home, bare, program(3), model), outputs[3])
	unpacked := Must(filepath.Glob(filepath.Join(home, ".cache", "redpoll", "*", "*")))
	unpacked = append(unpacked, Must(filepath.Glob(filepath.Join(home, "Library", "Caches", "redpoll", "*", "*")))...)
	Equal(t, len(unpacked), 1)
	Check(os.Truncate(unpacked[0], 5000))
	Equal(t, run(t, home, bare, program(3), model), outputs[3])
	Equal(t, run(t, home, append(bare, "HOME="), program(3), model), outputs[3])

	Equal(t, run(t, home, nil, program(0), model), outputs[0])
	installed := filepath.Join(home, ".local", "lib", native.FileName)
	Check(os.MkdirAll(filepath.Dir(installed), 0o700))
	Check(os.Rename(unpacked[0], installed))
	Equal(t, run(t, home, bare, program(1), model), outputs[1])
	Check(os.Rename(installed, filepath.Join(module, "bin", native.FileName)))
	Equal(t, run(t, home, bare, program(2), model), outputs[2])
}
