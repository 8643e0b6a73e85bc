package redpoll_test

import (
	"context"
	"iter"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"redpoll"
	. "redpoll/internal/testmodels"
)

func load(t *testing.T, path string, options ...redpoll.LoadOption) *redpoll.Model {
	model := Must(redpoll.Load(path, append(options, redpoll.Threads(1))...))
	t.Cleanup(func() { model.Close() })
	return model
}

// seeded gives n sampled tokens, with log-probabilities that show any change in the logits.
func seeded(n int) []redpoll.Option {
	return []redpoll.Option{
		redpoll.MaxTokens(n), redpoll.Seed(3), redpoll.Temperature(1), redpoll.TopP(0.9), redpoll.Logprobs(2),
	}
}

var endless = redpoll.MaxTokens(math.MaxInt32)

// gather gives a stream's pieces of text and its completion, and checks that they agree.
func gather(t *testing.T, events iter.Seq2[redpoll.Event, error]) (pieces []string, completion *redpoll.Completion) {
	reasoning := ""
	for event, err := range events {
		Check(err)
		Equal(t, completion, nil)
		if event.Text != "" {
			pieces = append(pieces, event.Text)
		}
		reasoning, completion = reasoning+event.Reasoning, event.Completion
	}
	Equal(t, []string{strings.Join(pieces, ""), reasoning}, []string{completion.Text, completion.Reasoning})
	return pieces, completion
}

func TestAStreamHasWholeCharactersAndEndsWithItsCompletion(t *testing.T) {
	model := load(t, Scripted(t, "a🦢é."+End))
	pieces, completion := gather(t, model.GenerateStream(t.Context(), "Q", redpoll.Temperature(0)))
	Equal(t, pieces, []string{"a", "🦢", "é", "."})
	tokens := []int{98, 0xf1, 0xa0, 0xa7, 0xa3, 0xc4, 0xaa, 47, 0}
	Equal(t, completion, &redpoll.Completion{Text: "a🦢é.", Tokens: tokens, FinishReason: "stop", PromptTokens: 1})

	question := []redpoll.Message{redpoll.System("S"), redpoll.User("U"), redpoll.Assistant("A"), redpoll.User("U")}
	Equal(t, Must(model.Chat(t.Context(), question, redpoll.Stop("é"), redpoll.Stop("x"))).Text, "a🦢")
	Equal(t, Must(model.Generate(t.Context(), "Q", redpoll.StopTokens(0xf1))).Text, "a")
	Equal(t, Must(model.Generate(t.Context(), "Q", redpoll.MaxTokens(1))).FinishReason, "length")
	Equal(t, Must(model.Generate(t.Context(), "Q", redpoll.LogitBias(map[int]float64{47: 1000}), redpoll.MaxTokens(2))).Text, "..")
}

func TestReasoningComesApartFromTheAnswer(t *testing.T) {
	model := load(t, Path(t, "world.bin"))
	options := append(seeded(20), redpoll.Thinking(true), redpoll.ThinkingBudget(6))
	_, completion := gather(t, model.ChatStream(t.Context(), []redpoll.Message{redpoll.User("Why?")}, options...))
	if completion.Reasoning == "" || completion.Text == "" {
		t.Errorf("got %+v", completion)
	}
	first := completion.Logprobs[0]
	Equal(t, []int{len(completion.Logprobs), first.Token, len(first.Top)}, []int{20, completion.Tokens[0], 2})
	Equal(t, first.Logprob < 0 && first.Logprob <= first.Top[0].Logprob, true)
}

func TestRoleNamesWriteThePrompt(t *testing.T) {
	model := load(t, Path(t, "rwkv5.bin"), redpoll.RoleNames("Bob", "Alice"))
	chat := Must(model.Chat(t.Context(), []redpoll.Message{redpoll.User("a\x00b")}, seeded(1)...))
	Equal(t, chat.Logprobs, Must(model.Generate(t.Context(), "Bob: a\x00b\n\nAlice:", seeded(1)...)).Logprobs)
}

func TestEachOptionIsCheckedUnderItsOwnName(t *testing.T) {
	model := load(t, Path(t, "rwkv7.bin"))
	for words, option := range map[string]redpoll.Option{
		"`max_tokens`":           redpoll.MaxTokens(-1),
		"temperature must":       redpoll.Temperature(-1),
		"the option temperature": redpoll.Temperature(math.NaN()),
		"`top_k`":                redpoll.TopK(-1),
		"top_p must":             redpoll.TopP(2),
		"min_p must":             redpoll.MinP(2),
		"typical_p must":         redpoll.TypicalP(2),
		"repeat_penalty must":    redpoll.RepeatPenalty(0),
		"`repeat_window`":        redpoll.RepeatWindow(-1),
		"presence_penalty must":  redpoll.PresencePenalty(1e3),
		"frequency_penalty must": redpoll.FrequencyPenalty(1e3),
		"penalty_decay must":     redpoll.PenaltyDecay(2),
		"logprobs must":          redpoll.Logprobs(999),
		"`thinking_budget`":      redpoll.ThinkingBudget(-1),
		"needs messages":         redpoll.Thinking(true),
		"banned token 256":       redpoll.Ban(256),
		"stop token 256":         redpoll.StopTokens(256),
		"stop is not UTF-8":      redpoll.Stop("\xff"),
		"guidance scale":         redpoll.Guidance(1e3, "a"),
		"negative prompt":        redpoll.Guidance(2, ""),
	} {
		Fails(t, ErrOf(model.Generate(t.Context(), "a", redpoll.Option{}, option)), redpoll.ErrInvalidArgument, words)
	}
	for words, option := range map[string]redpoll.LoadOption{
		"`quant`":       redpoll.Quant("Q9"),
		"`threads`":     redpoll.Threads(-1),
		"`max_batch`":   redpoll.MaxBatch(-1),
		"`cache_bytes`": redpoll.CacheBytes(-1),
		"`gpu_layers`":  redpoll.GPULayers(-1),
	} {
		Fails(t, ErrOf(redpoll.Load(Path(t, "rwkv7.bin"), option)), redpoll.ErrInvalidArgument, words)
	}
	for _, option := range []redpoll.LoadOption{redpoll.LoRA("absent.st", 0), redpoll.TunedState("absent.st")} {
		Fails(t, ErrOf(redpoll.Load(Path(t, "rwkv7.bin"), option)), redpoll.ErrIO, "absent.st")
	}
	misfit := load(t, Path(t, "rwkv7.bin"), redpoll.TokenizerFile("world"), redpoll.GPU("unused"))
	Fails(t, ErrOf(misfit.Tokenize("a")), redpoll.ErrInvalidArgument, "the model has 256")
}

func TestErrorsHaveKinds(t *testing.T) {
	model, junk := load(t, Path(t, "llama")), filepath.Join(t.TempDir(), "junk.bin")
	Check(os.WriteFile(junk, []byte("This is no model at all, but it is long enough for one's header."), 0o600))
	Fails(t, ErrOf(redpoll.Load("absent.bin")), redpoll.ErrIO, "absent.bin")
	Fails(t, ErrOf(redpoll.Load(junk)), redpoll.ErrBadFile, "junk.bin")
	Fails(t, ErrOf(redpoll.Load("nobody/nothing")), redpoll.ErrDownload, "nobody/nothing")
	Fails(t, ErrOf(redpoll.Load(Path(t, "llama")+"\x00x")), redpoll.ErrInvalidArgument, "zero byte")
	Fails(t, ErrOf(model.Generate(t.Context(), strings.Repeat("x", 3000))), redpoll.ErrContextFull, "2048")
	Fails(t, ErrOf(model.Generate(t.Context(), "\xff")), redpoll.ErrInvalidArgument, "UTF-8")
	Fails(t, ErrOf(model.Chat(t.Context(), []redpoll.Message{redpoll.User("\xff")})), redpoll.ErrInvalidArgument, "UTF-8")
	Fails(t, ErrOf(model.Chat(t.Context(), []redpoll.Message{{Role: "bot"}})), redpoll.ErrInvalidArgument, "bot")
	Fails(t, ErrOf(model.Chat(t.Context(), nil)), redpoll.ErrInvalidArgument, "empty")
}

func TestGoroutinesGetWhatTheyWouldAlone(t *testing.T) {
	for _, name := range []string{"rwkv6.bin", "llama"} {
		model := load(t, Path(t, name), redpoll.MaxBatch(8), redpoll.CacheBytes(0))
		prompts := []string{"a", "bb", strings.Repeat("c", 70)}
		vectors := Must(model.Embed(t.Context(), prompts))
		var group sync.WaitGroup
		for index, prompt := range prompts {
			alone := Must(model.Generate(t.Context(), prompt, seeded(4)...))
			// Together, more than may be inside the library at once.
			for range 100 {
				group.Add(1)
				go func() {
					defer group.Done()
					got := Must(model.Generate(t.Context(), prompt, seeded(4)...))
					// Equal prompts that run together are read once.
					got.CachedTokens = 0
					Equal(t, got, alone)
				}()
			}
			Equal(t, Must(model.Embed(t.Context(), []string{prompt}))[0], vectors[index])
		}
		group.Wait()
	}
}

func TestStoppingEarlyFreesThePlaceInTheBatch(t *testing.T) {
	model := load(t, Path(t, "rwkv7.bin"), redpoll.MaxBatch(1))
	for range model.GenerateStream(t.Context(), "a", endless) {
		break
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var last error
	for _, last = range model.GenerateStream(ctx, "a", endless) {
		cancel()
	}
	Fails(t, last, context.Canceled, "")

	ctx, cancel = context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	Fails(t, ErrOf(model.Embed(ctx, []string{strings.Repeat("a", 1e6)})), context.DeadlineExceeded, "")
	Fails(t, ErrOf(model.Generate(ctx, "a", endless)), context.DeadlineExceeded, "")
	Equal(t, len(Must(model.Generate(t.Context(), "a", seeded(3)...)).Tokens), 3)
}

func TestCloseEndsCallsInProgress(t *testing.T) {
	model := load(t, Path(t, "rwkv7.bin"))
	chat, other := Must(model.NewConversation()), make(chan error)
	go func() { other <- ErrOf(model.Generate(t.Context(), "b", endless)) }()
	var last error
	for _, last = range model.GenerateStream(t.Context(), "a", endless) {
		Check(model.Close())
	}
	for _, err := range []error{last, <-other, ErrOf(model.Tokenize("a")), ErrOf(chat.Say(t.Context(), "a"))} {
		Fails(t, err, redpoll.ErrClosed, "")
	}
}

func TestTokens(t *testing.T) {
	model := load(t, Path(t, "world.bin"))
	Equal(t, Must(model.Tokenize("User: hi")), []int{24281, 59, 4571})
	Equal(t, Must(model.Tokenize("")), []int{})
	Equal(t, Must(model.Detokenize([]int{3319, -1, 167, 70000, 163})), "🦢")
	Equal(t, Must(model.Detokenize(Must(model.Tokenize("a\x00b")))), "a\x00b")
}

func TestEmbeddings(t *testing.T) {
	model := load(t, Path(t, "rwkv4.bin"))
	mean := Must(model.Embed(t.Context(), []string{"a", "ab"}))
	last := Must(model.Embed(t.Context(), []string{"a", "ab"}, redpoll.PoolLast()))
	Equal(t, mean[0], last[0])
	var square, product float64
	for index, value := range mean[1] {
		square, product = square+float64(value*value), product+float64(value*last[1][index])
	}
	Equal(t, len(mean[1]) == 64 && math.Abs(square-1) < 1e-5 && product < 0.99, true)
	Equal(t, len(Must(model.Embed(t.Context(), []string{"a"}, redpoll.PoolState()))[0]), 5*64*3)
	Equal(t, len(Must(model.Embed(t.Context(), nil))), 0)
	Fails(t, ErrOf(model.Embed(t.Context(), []string{"a", ""})), redpoll.ErrInvalidArgument, "empty")
}

func TestConvertWritesWhatQuantLoads(t *testing.T) {
	output := filepath.Join(t.TempDir(), "small.bin")
	Check(redpoll.Convert(Path(t, "rwkv7.bin"), output, redpoll.Quant("Q8_0")))
	written, loaded := load(t, output), load(t, Path(t, "rwkv7.bin"), redpoll.Quant("Q8_0"))
	Equal(t, Must(written.Generate(t.Context(), "a", seeded(5)...)), Must(loaded.Generate(t.Context(), "a", seeded(5)...)))
	info := written.Info()
	Equal(t, []any{info.Architecture, info.VocabSize, info.Width, info.Layers, info.Context}, []any{"rwkv7", 256, 64, 3, 0})
	Equal(t, info.WeightBytes["Q8_0"] > 0 && info.Parameters > 0 && info.Kernels != "", true)
}

func TestTheCacheFolderOutlivesTheModel(t *testing.T) {
	folder := t.TempDir()
	for _, cached := range []int{0, 5} {
		model := load(t, Path(t, "rwkv7.bin"), redpoll.CacheFolder(folder))
		Equal(t, Must(model.Generate(t.Context(), "abcdef", seeded(1)...)).CachedTokens, cached)
		Check(model.Close())
	}
}
