// Package rwkv has the API of the seasonjs/rwkv package, on Redpoll's engine. New programs are better
// served by package redpoll.
//
// Models and states are safe for use by many goroutines. Calls on different states run as one batch, and
// calls on one state run in the order that they were made.
package rwkv

import (
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"redpoll/internal/native"
)

// RwkvOptions are the settings of a model and of all its states.
type RwkvOptions struct {
	// PrintError also writes errors to the standard logger.
	PrintError bool
	// MaxTokens limits each prediction. With 0, a prediction only reads its input.
	MaxTokens int
	// StopString ends a prediction, and is left out of it. An empty one does nothing.
	StopString string
	// Temperature is applied after TopP. 0 is greedy.
	Temperature float32
	// TopP keeps the likeliest tokens up to this sum of probabilities. 0 and 1 keep all.
	TopP          float32
	TokenizerType TokenizerType
	// CpuThreads is 0 for one thread for each physical core.
	CpuThreads uint32
	GpuEnable  bool
	// GpuOffLoadLayers is how many layers GpuEnable moves to the GPU. 0 is all.
	GpuOffLoadLayers uint32
}

// QuantizedFormat names a type of weights.
type QuantizedFormat string

// The formats of rwkv.cpp.
const (
	Q4_0 QuantizedFormat = "Q4_0"
	Q4_1 QuantizedFormat = "Q4_1"
	Q5_0 QuantizedFormat = "Q5_0"
	Q5_1 QuantizedFormat = "Q5_1"
	Q8_0 QuantizedFormat = "Q8_0"
)

// RwkvModel is a shared library, and after LoadFromFile a model.
type RwkvModel struct {
	library *native.Library
	options RwkvOptions

	mutex  sync.Mutex
	loaded *weights
}

// weights is what one LoadFromFile gave.
type weights struct {
	native.Model
	stateLength int
}

// NewRwkvAutoModel uses the installed library, or the one given to redpoll.UseLibrary or
// redpoll.UseEmbeddedLibrary. If there is none, the error says where it looked and how to get it.
func NewRwkvAutoModel(options RwkvOptions) (*RwkvModel, error) {
	return newModel(native.Default, options)
}

// NewRwkvModel uses the libredpoll_c at dylibPath.
func NewRwkvModel(dylibPath string, options RwkvOptions) (*RwkvModel, error) {
	return newModel(func() (*native.Library, error) { return native.Open(dylibPath) }, options)
}

func newModel(open func() (*native.Library, error), options RwkvOptions) (*RwkvModel, error) {
	if options.TokenizerType > World {
		return nil, options.report(invalid("the TokenizerType %d is neither Normal nor World", options.TokenizerType))
	}
	library, err := open()
	if err != nil {
		return nil, options.report(err)
	}
	return &RwkvModel{library: library, options: options}, nil
}

// LoadFromFile loads an RWKV model of any format that Redpoll opens. If that succeeds, it closes the
// earlier one and its states.
func (m *RwkvModel) LoadFromFile(path string) error {
	loaded, err := m.load(path)
	if err == nil {
		m.replace(loaded)
	}
	return m.options.report(err)
}

func (m *RwkvModel) load(path string) (*weights, error) {
	if _, err := stat(path); err != nil {
		return nil, err
	}
	// Its texts always go on from a state of their own, so a cache of prompts would stay empty.
	options := native.Options{"threads": m.options.CpuThreads, "cache_bytes": 0}
	if m.options.TokenizerType == World {
		options["tokenizer"] = "world"
	}
	if layers := m.options.GpuOffLoadLayers; m.options.GpuEnable && layers > 0 {
		options["gpu_layers"] = layers
	} else if m.options.GpuEnable {
		options["gpu_layers"] = "all"
	}
	model, err := m.library.LoadModel(path, options)
	if err != nil {
		return nil, err
	}
	loaded, err := check(model)
	if err != nil {
		model.Close()
	}
	return loaded, err
}

// check makes sure that the model is RWKV, and has a tokenizer that fits.
func check(model native.Model) (*weights, error) {
	var info struct {
		StateLength int `json:"flat_state_len"`
	}
	if err := model.Info(&info); err != nil {
		return nil, err
	}
	if info.StateLength == 0 {
		return nil, native.Errorf(native.ErrUnsupported, "this is not an RWKV model: load it with redpoll.Load")
	}
	tokenizer, err := model.Tokenizer()
	if err != nil {
		return nil, err
	}
	tokenizer.Close()
	return &weights{model, info.StateLength}, nil
}

// stat keeps a mistyped path from being taken for a name on the hub.
func stat(path string) (os.FileInfo, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, native.Errorf(native.ErrIO, "cannot find the model file: %v", err)
	}
	return info, nil
}

func (m *RwkvModel) replace(loaded *weights) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if m.loaded != nil {
		m.loaded.Close()
	}
	m.loaded = loaded
}

// QuantizeModelFile writes the model in as the file out: ggmf, unless that name ends in .gguf. It needs
// no loaded model, and a failure leaves out as it was.
func (m *RwkvModel) QuantizeModelFile(in, out string, format QuantizedFormat) error {
	return m.options.report(m.quantize(in, out, native.Options{"quant": format}))
}

func (m *RwkvModel) quantize(in, out string, options native.Options) error {
	input, err := stat(in)
	if err != nil {
		return err
	}
	if slices.Contains([]string{".bin", ".gguf"}, strings.ToLower(filepath.Ext(out))) {
		return m.library.Convert(in, out, options)
	}
	// The library tells the format by the name, so it gets another.
	if output, err := os.Stat(out); err == nil && (os.SameFile(input, output) || !output.Mode().IsRegular()) {
		return invalid("the output %q is the input, or is not a regular file", out)
	}
	return native.Replace(out, "model.bin", func(partial string) error { return m.library.Convert(in, partial, options) })
}

// Close frees the model and its states, and ends their predictions. Closing it again does nothing.
func (m *RwkvModel) Close() error {
	m.replace(nil)
	return nil
}

// sampling has the settings for a prediction, with none of the model's recommended ones left over.
func (o *RwkvOptions) sampling() native.Options {
	topP := o.TopP
	if topP == 0 {
		topP = 1
	}
	return native.Options{
		"max_tokens": max(o.MaxTokens, 0), "stop": o.StopString, "temperature": o.Temperature, "top_p": topP, "top_k": 0,
	}
}

func (o *RwkvOptions) report(err error) error {
	if err != nil && o.PrintError {
		log.Print(err)
	}
	return err
}

func invalid(format string, values ...any) error {
	return native.Errorf(native.ErrInvalidArgument, format, values...)
}
