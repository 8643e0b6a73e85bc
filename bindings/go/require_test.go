package redpoll_test

import (
	"archive/zip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"redpoll/internal/native"
	. "redpoll/internal/testmodels"
)

func write(content string, path ...string) {
	Check(os.MkdirAll(filepath.Join(path[:len(path)-1]...), 0o700))
	Check(os.WriteFile(filepath.Join(path...), []byte(content), 0o700))
}

// publish puts the module in a folder that can serve as a module proxy.
func publish(t *testing.T, path, version string) (proxy string) {
	source, proxy := t.TempDir(), t.TempDir()
	module := filepath.Join(source, path+"@"+version)
	Check(os.MkdirAll(filepath.Dir(module), 0o700))
	run(t, ".", nil, "../../scripts/go-module", path, module)
	write(string(Must(os.ReadFile(filepath.Join(module, "go.mod")))), proxy, path, "@v", version+".mod")
	write(`{"Version": "`+version+`"}`, proxy, path, "@v", version+".info")

	file := Must(os.Create(filepath.Join(proxy, path, "@v", version+".zip")))
	defer file.Close()
	archive := zip.NewWriter(file)
	Check(filepath.WalkDir(module, func(name string, entry os.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			_, err = Must(archive.Create(Must(filepath.Rel(source, name)))).Write(Must(os.ReadFile(name)))
		}
		return err
	}))
	Check(archive.Close())
	return proxy
}

func TestAPlainRequireFindsTheLibraryThatCameWithTheCommand(t *testing.T) {
	const path = "example.com/birds/redpoll"
	model, app, installed := Path(t, "rwkv7.bin"), t.TempDir(), t.TempDir()
	write("module app\n\ngo 1.24\n\nrequire "+path+" v0.1.0\n", app, "go.mod")
	write(`package main

import ("fmt"; "os"; "`+path+`")

func main() {
	model, err := redpoll.Load(os.Args[1])
	if err != nil { panic(err) }
	fmt.Println(model.Info().Architecture)
}`, app, "main.go")

	// Nothing is looked up: the one dependency comes from what this module has downloaded.
	downloads := filepath.Join(strings.TrimSpace(run(t, ".", nil, "go", "env", "GOMODCACHE")), "cache", "download")
	offline := []string{
		"GOPROXY=file://" + publish(t, path, "v0.1.0") + ",file://" + downloads, "GOSUMDB=off", "GOMODCACHE=" + t.TempDir(),
		"GOFLAGS=-mod=mod -modcacherw", "GOWORK=off", "CGO_ENABLED=0",
	}
	run(t, app, offline, "go", "build", "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s")

	write("#!/bin/sh\n", installed, "bin", "redpoll")
	Check(os.Mkdir(filepath.Join(installed, "lib"), 0o700))
	Check(os.Symlink(LibraryPath(t), filepath.Join(installed, "lib", native.FileName)))
	bare := []string{"REDPOLL_LIBRARY=", "LD_LIBRARY_PATH=", "HOME=" + t.TempDir(), "PATH=" + filepath.Join(installed, "bin")}
	Equal(t, run(t, app, bare, filepath.Join(app, "app"), model), "rwkv7\n")
}
