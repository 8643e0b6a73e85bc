package rwkv_test

import (
	"bytes"
	"log"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"redpoll"
	. "redpoll/internal/testmodels"
	"redpoll/rwkv"
)

func load(t *testing.T, path string, options rwkv.RwkvOptions) *rwkv.RwkvModel {
	options.CpuThreads = 1
	model := Must(rwkv.NewRwkvModel(LibraryPath(t), options))
	t.Cleanup(func() { Check(model.Close()) })
	Check(model.LoadFromFile(path))
	return model
}

func random(t *testing.T, name string) *rwkv.RwkvModel {
	return load(t, Path(t, name), rwkv.RwkvOptions{MaxTokens: 12})
}

func scripted(t *testing.T, script, stop string) *rwkv.RwkvModel {
	return load(t, Scripted(t, script), rwkv.RwkvOptions{MaxTokens: 9, StopString: stop, TokenizerType: rwkv.World})
}

func gather(output chan string) (pieces []string) {
	for piece := range output {
		pieces = append(pieces, piece)
	}
	return pieces
}

func stream(state *rwkv.RwkvState, input string) []string {
	output := make(chan string)
	state.PredictStream(input, output)
	return gather(output)
}

func TestPredictEqualsGenerate(t *testing.T) {
	for _, name := range []string{"rwkv4.bin", "rwkv5.bin", "rwkv6.bin", "rwkv7.bin"} {
		other := Must(redpoll.Load(Path(t, name)))
		want := Must(other.Generate(t.Context(), "abcd", redpoll.Temperature(0), redpoll.MaxTokens(12))).Text
		Check(other.Close())
		model := Must(rwkv.NewRwkvAutoModel(rwkv.RwkvOptions{MaxTokens: 12}))
		Check(model.LoadFromFile(Path(t, name)))
		state := Must(model.InitState("ab"))
		Equal(t, Must(state.Predict("cd")), want)
		Equal(t, Must(Must(state.CleanState("abcd")).Predict("")), want)
		Equal(t, strings.Join(stream(Must(state.CleanState()), "abcd"), ""), want)
		Check(state.Err())
		Check(model.Close())
	}
}

func TestTheStateGoesOnFromItsOwnPrediction(t *testing.T) {
	short := Must(load(t, Path(t, "world.bin"), rwkv.RwkvOptions{MaxTokens: 6}).InitState())
	long := Must(random(t, "world.bin").InitState())
	Must(short.Predict("Hello"))
	Must(short.Predict(""))
	Must(long.Predict("Hello"))
	Equal(t, Must(short.SaveState()), Must(long.SaveState()))
}

func TestEachFormatIsTheOneItNames(t *testing.T) {
	LibraryPath(t)
	model, output := Must(rwkv.NewRwkvAutoModel(rwkv.RwkvOptions{})), filepath.Join(t.TempDir(), "model.q")
	// The ids in a ggmf header.
	for format, id := range map[rwkv.QuantizedFormat]byte{rwkv.Q4_0: 2, rwkv.Q4_1: 3, rwkv.Q5_0: 7, rwkv.Q5_1: 8, rwkv.Q8_0: 9} {
		Check(model.QuantizeModelFile(Path(t, "rwkv4.bin"), output, format))
		Equal(t, Must(os.ReadFile(output))[20], id)
	}
	Equal(t, len(Must(os.ReadDir(filepath.Dir(output)))), 1)
	Check(model.LoadFromFile(output))
	Check(model.Close())
}

func TestQuantizeErrorsAreReturned(t *testing.T) {
	model, folder := random(t, "rwkv4.bin"), t.TempDir()
	for _, name := range []string{"kept.bin", "kept"} {
		kept := filepath.Join(folder, name)
		Check(os.WriteFile(kept, []byte("kept"), 0o600))
		Fails(t, model.QuantizeModelFile("owner/absent", kept, rwkv.Q4_0), redpoll.ErrIO, "owner/absent")
		Fails(t, model.QuantizeModelFile(Path(t, "rwkv4.bin"), kept, "Q9"), redpoll.ErrInvalidArgument, "Q9")
		Fails(t, model.QuantizeModelFile("rwkv_test.go", kept, rwkv.Q4_0), redpoll.ErrBadFile, "rwkv_test.go")
		Equal(t, string(Must(os.ReadFile(kept))), "kept")
		Check(model.QuantizeModelFile(Path(t, "rwkv4.bin"), kept, rwkv.Q8_0))
		Fails(t, model.QuantizeModelFile(kept, kept, rwkv.Q4_0), redpoll.ErrInvalidArgument, "is the input")
	}
}

func TestAnEmptyStopStringStopsNothing(t *testing.T) {
	Equal(t, Must(Must(scripted(t, "abcd", "").InitState()).Predict("Q")), "abcdabcda")
}

func TestTokenZeroEndsTheText(t *testing.T) {
	Equal(t, Must(Must(scripted(t, "ab"+End, "\n").InitState()).Predict("Q")), "ab")
}

func TestTheStopStringIsReadButNotSent(t *testing.T) {
	model := scripted(t, "abcd", "bc")
	state := Must(model.InitState())
	Equal(t, stream(state, "Q"), []string{"a"})
	Equal(t, Must(state.Predict("")), "da")
}

func TestCharactersAreNotSplitBetweenTokens(t *testing.T) {
	state := Must(scripted(t, "🦢企"+End, "").InitState())
	Equal(t, stream(state, "Q"), []string{"🦢", "企"})
	Equal(t, Must(state.Predict("Q")), "🦢企")
}

func TestAStreamsErrorIsNotSentAsText(t *testing.T) {
	var logged bytes.Buffer
	log.SetOutput(&logged)
	defer log.SetOutput(os.Stderr)
	for _, prints := range []bool{false, true} {
		state := Must(load(t, Path(t, "rwkv4.bin"), rwkv.RwkvOptions{MaxTokens: 3, PrintError: prints}).InitState("a"))
		before := Must(state.SaveState())
		Equal(t, stream(state, "\xff"), nil)
		Fails(t, state.Err(), redpoll.ErrInvalidArgument, "UTF-8")
		Equal(t, Must(state.SaveState()), before)
		Equal(t, strings.Contains(logged.String(), "UTF-8"), prints)
		stream(state, "b")
		Check(state.Err())
	}
}

func TestGetEmbeddingLeavesTheStateAlone(t *testing.T) {
	other := Must(redpoll.Load(Path(t, "rwkv4.bin")))
	defer other.Close()
	state := Must(random(t, "rwkv4.bin").InitState("ab"))
	before := Must(state.SaveState())
	for range 2 {
		Equal(t, Must(state.GetEmbedding("cd", false)), Must(other.Embed(t.Context(), []string{"abcd"}, redpoll.PoolState()))[0])
		distilled, last := Must(state.GetEmbedding("cd", true)), Must(other.Embed(t.Context(), []string{"abcd"}, redpoll.PoolLast()))[0]
		var product, square float64
		for index, value := range distilled {
			product, square = product+float64(value*last[index]), square+float64(value*value)
		}
		Equal(t, len(distilled) == 64 && math.Abs(product/math.Sqrt(square)-1) < 1e-5, true)
		Equal(t, Must(state.SaveState()), before)
	}
	// RWKV-4 does not start from zeros: the fifth row of each layer is a running maximum.
	Equal(t, Must(Must(state.CleanState()).SaveState())[4*64], -1e30)
}

func TestSavedStatesAreCopies(t *testing.T) {
	model := random(t, "rwkv7.bin")
	state := Must(model.InitState("ab"))
	saved := Must(state.SaveState())
	first := Must(state.Predict("c"))
	Equal(t, saved, Must(Must(model.InitState("ab")).SaveState()))
	Check(state.LoadState(saved))
	clear(saved)
	Fails(t, ErrOf(state.Predict("")), redpoll.ErrInvalidArgument, "empty")
	Fails(t, state.LoadState(saved[1:]), redpoll.ErrInvalidArgument, "floats")
	Fails(t, state.LoadState(nil), redpoll.ErrInvalidArgument, "floats")
	Equal(t, Must(state.Predict("c")), first)
}

// Every draw is from the model's own probabilities, however many were made before it and however soon.
func TestDrawsFollowTheModel(t *testing.T) {
	const draws = 1500
	other := Must(redpoll.Load(Path(t, "rwkv7.bin")))
	defer other.Close()
	top := Must(other.Generate(t.Context(), "a", redpoll.MaxTokens(1), redpoll.Logprobs(256))).Logprobs[0].Top
	// A TopP of 0 keeps every token, and so nothing else may cut the tail.
	state := Must(load(t, Path(t, "rwkv7.bin"), rwkv.RwkvOptions{MaxTokens: 1, Temperature: 1}).InitState())
	counts := map[string]float64{}
	for range draws {
		counts[Must(Must(state.CleanState("a")).Predict(""))]++
	}
	for _, group := range [][]redpoll.Logprob{top[:8], top[8:32], top[32:]} {
		var got, want float64
		for _, entry := range group {
			if entry.Token < 128 {
				got, want = got+counts[string(rune(entry.Token))], want+draws*math.Exp(entry.Logprob)
			}
		}
		if want < 40 || math.Abs(got-want) > 6*math.Sqrt(want) {
			t.Errorf("%d tokens were drawn %v times, not about %.0f", len(group), got, want)
		}
	}
}

func TestStatesWorkFromManyGoroutines(t *testing.T) {
	model := random(t, "rwkv6.bin")
	shared, alone := Must(model.InitState("a")), Must(model.InitState("a"))
	want := Must(alone.Predict("b"))
	var group sync.WaitGroup
	for range 8 {
		group.Add(1)
		go func() {
			defer group.Done()
			Equal(t, Must(Must(model.InitState("a")).Predict("b")), want)
			stream(shared, "b")
			Check(shared.Err())
			Must(shared.GetEmbedding("c", true))
		}()
	}
	for range 7 {
		Must(alone.Predict("b"))
	}
	group.Wait()
	Equal(t, Must(shared.SaveState()), Must(alone.SaveState()))
}

func TestCallsKeepTheirOrderAndWaitForNoReader(t *testing.T) {
	model := random(t, "rwkv7.bin")
	state, alone, unread := Must(model.InitState()), Must(model.InitState()), make(chan string)
	first, second := Must(alone.Predict("a")), Must(alone.Predict("b"))
	state.PredictStream("a", unread)
	Equal(t, Must(state.Predict("b")), second)
	Equal(t, strings.Join(gather(unread), ""), first)
}

func TestCloseEndsAStream(t *testing.T) {
	model := load(t, Path(t, "rwkv7.bin"), rwkv.RwkvOptions{MaxTokens: math.MaxInt32})
	state, output := Must(model.InitState()), make(chan string)
	state.PredictStream("a", output)
	<-output
	Check(model.Close())
	gather(output)
	Fails(t, state.Err(), redpoll.ErrClosed, "")
	Fails(t, ErrOf(state.Predict("a")), redpoll.ErrClosed, "")
}

func TestMisuseIsAnError(t *testing.T) {
	model := Must(rwkv.NewRwkvModel(LibraryPath(t), rwkv.RwkvOptions{TokenizerType: rwkv.World}))
	Fails(t, ErrOf(model.InitState()), redpoll.ErrInvalidArgument, "LoadFromFile")
	Fails(t, model.LoadFromFile("owner/absent"), redpoll.ErrIO, "owner/absent")
	Fails(t, model.LoadFromFile("rwkv_test.go"), redpoll.ErrBadFile, "rwkv_test.go")
	Fails(t, model.LoadFromFile(Path(t, "llama")), redpoll.ErrUnsupported, "not an RWKV model")
	Fails(t, model.LoadFromFile(Path(t, "rwkv4.bin")), redpoll.ErrInvalidArgument, "the model has 256")
	Fails(t, ErrOf(rwkv.NewRwkvModel("./absent.so", rwkv.RwkvOptions{})), redpoll.ErrLibrary, "absent.so")
	Fails(t, ErrOf(rwkv.NewRwkvAutoModel(rwkv.RwkvOptions{TokenizerType: 2})), redpoll.ErrInvalidArgument, "TokenizerType")
	for _, state := range []*rwkv.RwkvState{nil, {}} {
		Equal(t, stream(state, "a"), nil)
		for _, err := range []error{state.Err(), state.LoadState(nil), ErrOf(state.Predict("a")), ErrOf(state.CleanState())} {
			Fails(t, err, redpoll.ErrInvalidArgument, "InitState")
		}
	}
}

func TestTheWorldTokenizerTakesAnyCharacter(t *testing.T) {
	LibraryPath(t)
	world := Must(rwkv.NewWorldTokenizer())
	Equal(t, Must(rwkv.Tokenizer(world).Encode("User: hi")), []int{24281, 59, 4571})
	Equal(t, Must(world.EncodeBytes([]rune("🦢"))), []int{3319, 167, 163})
	text := "\x00\U0010FFFD 企鹅\r\n𐍈"
	Equal(t, string(world.DecodeBytes(Must(world.Encode(text)))), text)
}

func TestTheNormalTokenizerComesFromTheHubsCache(t *testing.T) {
	vocabulary := Must(os.ReadFile(filepath.Join(Env(t, "REDPOLL_FIXTURES"), "tokenizers", "20B_tokenizer.json")))
	LibraryPath(t)
	cache, commit := t.TempDir(), strings.Repeat("a", 40)
	t.Setenv("HF_HUB_CACHE", cache)
	Fails(t, ErrOf(rwkv.NewNormalTokenizer()), redpoll.ErrDownload, "gpt-neox-20b")
	for name, content := range map[string][]byte{"refs/main": []byte(commit), "snapshots/" + commit + "/tokenizer.json": vocabulary} {
		path := filepath.Join(cache, "models--EleutherAI--gpt-neox-20b", name)
		Check(os.MkdirAll(filepath.Dir(path), 0o700))
		Check(os.WriteFile(path, content, 0o600))
	}
	var normal rwkv.Tokenizer = Must(rwkv.NewNormalTokenizer())
	Equal(t, Must(normal.Encode("Hello world\n")), []int{12092, 1533, 187})
	Equal(t, normal.Decode([]int{12092, 1533}), "Hello world")
}
