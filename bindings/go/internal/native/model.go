package native

import (
	"encoding/json"
	"unsafe"
)

// Each type below is the C type of the same name, and each method the function of the same name.
// After an error, a result must not be used.
type (
	Model        struct{ *object }
	Tokenizer    struct{ *object }
	Conversation struct{ *object }
	State        struct{ *object }
)

func (l *Library) LoadModel(name string, options Options) (Model, error) {
	if err := checkPaths(name); err != nil {
		return Model{}, err
	}
	encoded, err := options.encode()
	if err != nil {
		return Model{}, err
	}
	made, err := l.newFamily().adopt(l.modelFree, func(out *pointer) pointer { return l.modelLoad(name, encoded, out) })
	return Model{made}, err
}

// Close also closes everything that was made from the model.
func (m Model) Close() { m.closeAll() }

func (m Model) Info(info any) error { return readJSON(m.object, m.library.modelInfo, info) }

func readJSON(o *object, call func(self pointer, out *pointer) pointer, value any) error {
	encoded, err := read[byte](o, call)
	if err != nil {
		return err
	}
	return json.Unmarshal(encoded, value)
}

func (m Model) Tokenizer() (Tokenizer, error) {
	made, err := m.derive(m.library.tokenizerFree, m.library.modelTokenizer)
	return Tokenizer{made}, err
}

func (l *Library) OpenTokenizer(name string) (Tokenizer, error) {
	made, err := l.newFamily().adopt(l.tokenizerFree, func(out *pointer) pointer { return l.tokenizerOpen(name, out) })
	return Tokenizer{made}, err
}

func (t Tokenizer) Encode(text string) ([]int, error) {
	ids, err := read[uint32](t.object, func(self pointer, out *pointer) pointer {
		return t.library.tokenizerEncode(self, unsafe.StringData(text), uintptr(len(text)), out)
	})
	if err != nil {
		return nil, err
	}
	tokens := make([]int, len(ids))
	for index, id := range ids {
		tokens[index] = int(id)
	}
	return tokens, nil
}

func (t Tokenizer) Decode(tokens []int) (string, error) {
	ids := make([]uint32, 0, len(tokens))
	for _, token := range tokens {
		// An unknown id has no text, and must not wrap around to one that has.
		if uint64(token)>>32 == 0 {
			ids = append(ids, uint32(token))
		}
	}
	text, err := read[byte](t.object, func(self pointer, out *pointer) pointer {
		return t.library.tokenizerDecode(self, unsafe.SliceData(ids), uintptr(len(ids)), out)
	})
	return string(text), err
}

func (m Model) NewConversation(opening any) (Conversation, error) {
	encoded, err := encode(opening, "the messages")
	if err != nil {
		return Conversation{}, err
	}
	made, err := m.derive(m.library.conversationFree, func(self pointer, out *pointer) pointer {
		return m.library.conversationNew(self, encoded, out)
	})
	return Conversation{made}, err
}

func (m Model) LoadConversation(path string) (Conversation, error) {
	if err := checkPaths(path); err != nil {
		return Conversation{}, err
	}
	made, err := m.derive(m.library.conversationFree, func(self pointer, out *pointer) pointer {
		return m.library.conversationLoad(self, path, out)
	})
	return Conversation{made}, err
}

func (c Conversation) Clone() (Conversation, error) {
	made, err := c.derive(c.library.conversationFree, c.library.conversationClone)
	return Conversation{made}, err
}

func (c Conversation) Messages(messages any) error {
	return readJSON(c.object, c.library.conversationMessages, messages)
}

func (c Conversation) Save(path string) error {
	if err := checkPaths(path); err != nil {
		return err
	}
	return c.use(func(self pointer) error { return c.library.check(c.library.conversationSave(self, path)) })
}

// NewState gives the initial state for nil.
func (m Model) NewState(floats []float32) (State, error) {
	made, err := m.derive(m.library.stateFree, func(self pointer, out *pointer) pointer {
		return m.library.stateNew(self, unsafe.SliceData(floats), uintptr(len(floats)), out)
	})
	return State{made}, err
}

func (s State) Export() ([]float32, error) { return read[float32](s.object, s.library.stateExport) }
func (s State) Hidden() ([]float32, error) { return read[float32](s.object, s.library.stateHidden) }
