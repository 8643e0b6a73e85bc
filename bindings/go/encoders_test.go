package redpoll_test

import (
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"redpoll"
	. "redpoll/internal/testmodels"
)

// A recording is what sentence-transformers made of some texts, of which the last is too long.
type recording struct {
	Query   string
	Texts   []string
	Results [][]float32
}

func loadRecorded(t *testing.T, name string) (model *redpoll.Model, recorded recording) {
	Check(json.Unmarshal(Must(os.ReadFile(filepath.Join(Path(t, name), "recorded.json"))), &recorded))
	return load(t, Path(t, name)), recorded
}

func (r recording) check(t *testing.T, got []float32) {
	t.Helper()
	want := slices.Concat(r.Results...)
	if !slices.EqualFunc(got, want, func(a, b float32) bool { return math.Abs(float64(a-b)) < 2e-5 }) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestAnEmbeddingModelPoolsInItsOwnWay(t *testing.T) {
	model, recorded := loadRecorded(t, "bert-mean")
	recorded.check(t, slices.Concat(Must(model.Embed(t.Context(), recorded.Texts, redpoll.Truncate()))...))
	Fails(t, ErrOf(model.Embed(t.Context(), recorded.Texts)), redpoll.ErrContextFull, "text 3")
	Fails(t, ErrOf(model.Rerank(t.Context(), "a", nil)), redpoll.ErrInvalidArgument, "embedding model")
}

func TestARerankerScoresEachDocument(t *testing.T) {
	model, recorded := loadRecorded(t, "bert-rerank")
	recorded.check(t, Must(model.Rerank(t.Context(), recorded.Query, recorded.Texts, redpoll.Truncate())))
	Equal(t, len(Must(model.Rerank(t.Context(), "a", nil))), 0)
	Fails(t, ErrOf(model.Rerank(t.Context(), recorded.Query, recorded.Texts)), redpoll.ErrContextFull, "document 3")
	Fails(t, ErrOf(model.Rerank(t.Context(), "a", []string{"\xff"})), redpoll.ErrInvalidArgument, "UTF-8")
}
