package native

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	. "redpoll/internal/testmodels"
)

func TestAMissingLibrarySaysWhereItLookedAndHowToGetIt(t *testing.T) {
	first, second := t.TempDir(), t.TempDir()
	t.Setenv("REDPOLL_LIBRARY", "")
	Fails(t, ErrOf(find([]string{first, second})), ErrLibrary, first+", "+second+". To get it, run `cargo build")
	Check(os.WriteFile(filepath.Join(second, FileName), nil, 0o600))
	Equal(t, Must(find([]string{first, second})), filepath.Join(second, FileName))
	Fails(t, Use(filepath.Join(second, FileName)), ErrLibrary, "cannot open")
	t.Setenv("REDPOLL_LIBRARY", filepath.Join(first, "absent"))
	Fails(t, ErrOf(find([]string{second})), ErrLibrary, "REDPOLL_LIBRARY names no file")
}

func TestTheWorkingDirectoryIsNeverSearched(t *testing.T) {
	t.Setenv(searchPath, "."+string(filepath.ListSeparator))
	t.Setenv("HOME", "")
	for _, folder := range folders() {
		Equal(t, filepath.IsAbs(folder), true)
	}
}

func TestAnotherLibraryIsRefusedByName(t *testing.T) {
	other := map[string]string{"linux": "libc.so.6", "darwin": "/usr/lib/libSystem.B.dylib", "windows": "kernel32.dll"}
	Fails(t, ErrOf(Open(other[runtime.GOOS])), ErrLibrary, "it has no redpoll_abi_version")
}

// counted makes an object that sends on freed when it is freed.
func counted(f *family, freed chan<- pointer, id pointer) *object {
	return Must(f.adopt(func(self pointer) { freed <- self }, func(out *pointer) pointer { *out = id; return 0 }))
}

func TestAnObjectIsFreedOnceAndNeverDuringACall(t *testing.T) {
	f, freed := new(Library).newFamily(), make(chan pointer, 9)
	busy, idle := counted(f, freed, 1), counted(f, freed, 2)
	Check(busy.use(func(pointer) error {
		busy.Close()
		f.closeAll()
		Equal(t, []pointer{<-freed, pointer(len(freed))}, []pointer{2, 0})
		return nil
	}))
	idle.Close()
	f.closeAll()
	Equal(t, []pointer{<-freed, pointer(len(freed))}, []pointer{1, 0})
	Fails(t, busy.use(nil), ErrClosed, "")
}

func TestTheGarbageCollectorFreesAForgottenObject(t *testing.T) {
	f, freed := new(Library).newFamily(), make(chan pointer, 9)
	kept := counted(f, freed, 1)
	counted(f, freed, 2)
	runtime.GC()
	select {
	case id := <-freed:
		Equal(t, id, 2)
	case <-time.After(time.Minute):
		t.Error("it was never freed")
	}
	Check(kept.use(func(pointer) error { return nil }))
}
