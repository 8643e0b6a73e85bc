package rwkv

import "redpoll/internal/native"

// TokenizerType chooses a model's tokenizer.
type TokenizerType uint8

const (
	// Normal is the tokenizer that the model implies. For the Pile models that is GPT-NeoX-20B's: a
	// 20B_tokenizer.json beside the model, or else a download from the hub.
	Normal TokenizerType = iota
	// World is that of the World models. It is built in.
	World
)

// Tokenizer turns text into token ids and back.
type Tokenizer interface {
	Encode(in string) ([]int, error)
	Decode(in []int) string
}

// NormalTokenizer is GPT-NeoX-20B's tokenizer.
type NormalTokenizer struct{ tokenizer }

// WorldTokenizer is the tokenizer of the World models.
type WorldTokenizer struct{ tokenizer }

// NewNormalTokenizer takes the vocabulary from the Hugging Face cache, or downloads it there.
func NewNormalTokenizer() (*NormalTokenizer, error) {
	opened, err := openTokenizer("20b")
	if err != nil {
		return nil, err
	}
	return &NormalTokenizer{opened}, nil
}

// NewWorldTokenizer needs no file but the library.
func NewWorldTokenizer() (*WorldTokenizer, error) {
	opened, err := openTokenizer("world")
	if err != nil {
		return nil, err
	}
	return &WorldTokenizer{opened}, nil
}

// EncodeBytes is Encode for runes.
func (t *WorldTokenizer) EncodeBytes(src []rune) ([]int, error) { return t.Encode(string(src)) }

// DecodeBytes is Decode for runes.
func (t *WorldTokenizer) DecodeBytes(tokens []int) []rune { return []rune(t.Decode(tokens)) }

type tokenizer struct{ native native.Tokenizer }

func openTokenizer(name string) (tokenizer, error) {
	library, err := native.Default()
	if err != nil {
		return tokenizer{}, err
	}
	opened, err := library.OpenTokenizer(name)
	return tokenizer{opened}, err
}

// Encode gives the ids of any UTF-8 text.
func (t tokenizer) Encode(in string) ([]int, error) { return t.native.Encode(in) }

// Decode gives the text of a whole sequence, with U+FFFD for invalid bytes. Unknown ids have none.
func (t tokenizer) Decode(in []int) string {
	// It fails only after Close, which nothing calls.
	text, _ := t.native.Decode(in)
	return text
}
