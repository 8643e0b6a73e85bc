package redpoll

import (
	"context"
	"maps"
	"slices"

	"redpoll/internal/native"
)

// A Model is loaded weights, with the threads that run them and a cache of earlier prompts.
type Model struct {
	native native.Model
	info   Info
}

// Info describes a model.
type Info struct {
	// Architecture is a name such as "rwkv7" or "llama".
	Architecture string `json:"architecture"`
	VocabSize    int    `json:"vocab_size"`
	// Width is the length of a hidden state, and so of an embedding.
	Width  int `json:"width"`
	Layers int `json:"layers"`
	// Context is the most tokens in a text, or 0 if there is no limit, as with RWKV.
	Context    int   `json:"context"`
	Parameters int64 `json:"parameters"`
	// WeightBytes is the size of the weights of each type.
	WeightBytes map[string]int64 `json:"weight_bytes"`
	// Kernels names the CPU's instruction set.
	Kernels string `json:"kernels"`
	// GPU names the GPU that has GPULayers of the layers, or is empty.
	GPU       string `json:"gpu"`
	GPULayers int    `json:"gpu_layers"`
}

// Load loads a file, a folder, or OWNER/REPO[@REVISION][/FILE] from the Hugging Face hub.
func Load(name string, options ...LoadOption) (*Model, error) {
	library, err := native.Default()
	if err != nil {
		return nil, err
	}
	m := new(Model)
	if m.native, err = library.LoadModel(name, collect(options)); err != nil {
		return nil, err
	}
	if err := m.native.Info(&m.info); err != nil {
		m.native.Close()
		return nil, err
	}
	return m, nil
}

// Convert writes a model as GGUF if output ends in .gguf, or as ggmf if in .bin. It takes [Quant], [LoRA],
// [TunedState] and [TokenizerFile]. A failure leaves output as it was.
func Convert(name, output string, options ...LoadOption) error {
	library, err := native.Default()
	if err != nil {
		return err
	}
	return library.Convert(name, output, collect(options))
}

// Close frees the model and its conversations. Calls in progress, and later ones, fail with [ErrClosed].
// Closing it again does nothing.
func (m *Model) Close() error {
	m.native.Close()
	return nil
}

// Info describes the model.
func (m *Model) Info() Info {
	info := m.info
	info.WeightBytes = maps.Clone(info.WeightBytes)
	return info
}

// Tokenize encodes plain text: there is no BOS, and the name of a control token is only its characters.
func (m *Model) Tokenize(text string) ([]int, error) {
	tokenizer, err := m.native.Tokenizer()
	if err != nil {
		return nil, err
	}
	defer tokenizer.Close()
	return tokenizer.Encode(text)
}

// Detokenize gives the text of a whole sequence, with U+FFFD for invalid bytes. Control tokens and
// unknown ids have none.
func (m *Model) Detokenize(tokens []int) (string, error) {
	tokenizer, err := m.native.Tokenizer()
	if err != nil {
		return "", err
	}
	defer tokenizer.Close()
	return tokenizer.Decode(tokens)
}

// Embed gives a vector for each text. No text changes another's.
func (m *Model) Embed(ctx context.Context, texts []string, options ...EmbedOption) ([][]float32, error) {
	if len(texts) == 0 {
		return nil, nil
	}
	stream, err := m.native.Embed(texts, collect(options))
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	floats, err := stream.Vectors(ctx)
	if err != nil {
		return nil, err
	}
	return slices.Collect(slices.Chunk(floats, len(floats)/len(texts))), nil
}

// Rerank gives a reranker's score for each document, in their order: the higher, the better it answers query.
// Of the options it takes only [Truncate].
func (m *Model) Rerank(ctx context.Context, query string, documents []string, options ...EmbedOption) ([]float32, error) {
	stream, err := m.native.Rerank(query, documents, collect(options))
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	return stream.Vectors(ctx)
}
