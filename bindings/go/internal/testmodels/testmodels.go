// Package testmodels gives the tests their models, and a few checks.
package testmodels

import (
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
)

func init() { os.Setenv("HF_HUB_OFFLINE", "1") }

// Skip says that a test lacks a prerequisite. In CI that is a failure.
func Skip(t testing.TB, reason string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatal("nothing may be skipped in CI:", reason)
	}
	t.Skip("SKIPPED:", reason)
}

// Env gives a variable that the test needs.
func Env(t testing.TB, name string) string {
	t.Helper()
	value := os.Getenv(name)
	if value == "" {
		Skip(t, name+" is not set (see docs/testing.md)")
	}
	return value
}

// LibraryPath is that of the shared library.
func LibraryPath(t testing.TB) string { return Env(t, "REDPOLL_LIBRARY") }

// Path is that of one of the test kit's random models.
func Path(t testing.TB, name string) string {
	LibraryPath(t)
	return filepath.Join(Env(t, "REDPOLL_TEST_MODELS"), name)
}

// End is, in a script, the token that ends a text.
const End = "\x00"

// Scripted writes an RWKV-4 with the World vocabulary that says script over and over, a byte at a time.
// Its layer adds nothing, so each token alone decides the next, and no byte may appear twice.
func Scripted(t testing.TB, script string) string {
	const vocab, width = 65536, 16
	LibraryPath(t)
	embedding, head := make([]float32, vocab*width), make([]float32, vocab*width)
	for token := range vocab {
		embedding[token*width] = 1
	}
	for channel, b := range []byte(script) {
		token := int(b) + 1
		if b == End[0] {
			token = 0
		}
		head[token*width+channel] = 10
		embedding[token*width] = 0
		embedding[token*width+(channel+1)%len(script)] = 1
	}

	file := Must(binary.Append(nil, binary.LittleEndian, []int32{0x67676d66, 101, vocab, width, 1, 0}))
	add := func(names string, values []float32) {
		for name := range strings.FieldsSeq(names) {
			header := []int32{2, int32(len(name)), 0, width, int32(len(values) / width)}
			if len(values) == width {
				header = []int32{1, int32(len(name)), 0, width}
			}
			file = append(Must(binary.Append(file, binary.LittleEndian, header)), name...)
			file = Must(binary.Append(file, binary.LittleEndian, values))
		}
	}
	inBlock := func(names string) string { return "blocks.0." + strings.ReplaceAll(names, " ", " blocks.0.") }
	add("emb.weight", embedding)
	add("head.weight", head)
	add("ln_out.weight "+inBlock("ln0.weight ln1.weight ln2.weight"), slices.Repeat([]float32{1}, width))
	add("ln_out.bias "+inBlock("ln0.bias ln1.bias ln2.bias att.time_first att.time_decay"), make([]float32, width))
	add(inBlock("att.time_mix_k att.time_mix_v att.time_mix_r ffn.time_mix_k ffn.time_mix_r"), make([]float32, width))
	add(inBlock("att.key.weight att.value.weight att.receptance.weight att.output.weight"), make([]float32, width*width))
	add(inBlock("ffn.key.weight ffn.value.weight ffn.receptance.weight"), make([]float32, width*width))
	path := filepath.Join(t.TempDir(), "scripted.bin")
	Check(os.WriteFile(path, file, 0o600))
	return path
}

// Check panics on an error, which works in any goroutine.
func Check(err error) {
	if err != nil {
		panic(err)
	}
}

// Must gives a result that has no error.
func Must[T any](value T, err error) T {
	Check(err)
	return value
}

// ErrOf drops a result.
func ErrOf[T any](_ T, err error) error { return err }

// Equal checks that two values are deeply equal.
func Equal[T any](t testing.TB, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %#v, want %#v", got, want)
	}
}

// Fails checks an error's kind, and that its message has these words.
func Fails(t testing.TB, err, kind error, words string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		t.Errorf("got the error %v, want %q with %q", err, kind, words)
	}
}
